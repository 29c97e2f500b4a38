// A question with its answer, as the reader sees it and as the model is told it. Both come from the one record:
// { task, text, files, model, remark, answer, reasoning, found, timings, ending, error }.

import { findingLine, findingsView, pictureView } from "./boxes.js";
import { element, ui, update } from "./dom.js";
import { caption, fileField, isVideo } from "./files.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "Cut short", stopped: "Stopped" };

export const isAnswered = (turn) => Boolean(turn.answer.trim() || turn.found.length);

function asked({ task, text }) {
  const name = ui.task.querySelector(`[value=${task}]`).text;
  return task === "chat" ? text : [name, text].filter(Boolean).join(": ");
}

function filePart(file) {
  if (isVideo(file)) return { type: "video_url", video_url: { url: file.content.url } };
  return { type: "file", file: fileField(file, file.pages) };
}

export function userMessage(turn) {
  return { role: "user", content: [...turn.files.map(filePart), { type: "text", text: asked(turn) }] };
}

export function assistantMessage({ task, answer, reasoning, found }) {
  const findings = found.flatMap(({ objects }) => objects.map(findingLine)).join("\n") || "0 found";
  return { role: "assistant", content: task === "chat" ? answer : findings, reasoning_content: reasoning || undefined };
}

function fileView(file) {
  const picture = file.preview?.image && pictureView(file.preview, file.name);
  const words = file.preview?.kind !== "picture" && element("figcaption", {}, caption(file));
  return element("figure", {}, picture, words);
}

function factsLine({ model, timings, ending }) {
  const facts = [ENDINGS[ending], ui.model.length > 1 && model];
  if (timings) {
    const cached = timings.cache_n ? ` (${timings.cache_n} cached)` : "";
    facts.push(
      `Prompt: ${timings.prompt_n + timings.cache_n} tokens${cached} in ${(timings.prompt_ms / 1000).toFixed(2)} s`,
      `Answer: ${timings.predicted_n} tokens at ${timings.predicted_per_second.toFixed(0)} a second`,
    );
  }
  return ending ? facts.filter(Boolean).join(" · ") : "";
}

// `show` brings the elements up to date with the turn.
export function turnView(turn) {
  const files = element("div", { className: turn.task === "chat" ? "files" : "files small" });
  const words = element("p", { className: "text" }, asked(turn));
  const question = element("article", { className: "user", ariaLabel: "You" }, files, words);
  const [summary, thoughts] = [element("summary"), element("p")];
  const reasoning = element("details", { className: "reasoning" }, summary, thoughts);
  const [found, text] = [element("div", { className: "found" }), element("div", { className: "text prose" })];
  const [facts, error] = [element("p", { className: "facts" }), element("p", { className: "error", role: "alert" })];
  const reply = element("article", { className: "assistant", ariaLabel: "Answer" });
  const remark = element("p", { className: "remark" });
  reply.append(remark, reasoning, found, text, facts, error);
  let previews = null;

  function show() {
    if (!previews || turn.files.some((file, index) => file.preview !== previews[index])) {
      previews = turn.files.map((file) => file.preview);
      files.replaceChildren(...turn.files.map(fileView));
    }
    reply.ariaBusy = String(!turn.ending);
    remark.textContent = turn.remark ?? "";
    reasoning.hidden = !turn.reasoning;
    summary.textContent = turn.answer || turn.ending ? "Reasoning" : "Reasoning…";
    thoughts.append(turn.reasoning.slice(thoughts.textContent.length));
    thoughts.normalize();
    found.append(...turn.found.slice(found.children.length).map(findingsView));
    update(text, markdown(turn.answer.trimStart()));
    facts.textContent = factsLine(turn);
    error.textContent = turn.error ?? "";
  }

  show();
  return { node: element("div", { className: "turn" }, question, reply), show };
}
