// The conversation. What is in the log is what the model is sent, so a question that gets no answer leaves the log,
// and goes back into the box.

import { events, json } from "./api.js";
import { composer, draft, offerTasks, putBack, take } from "./composer.js";
import { followEnd, ui } from "./dom.js";
import { CHAT } from "./errors.js";
import { isVideo, prepare, preview } from "./files.js";
import { models } from "./models.js";
import { restore, saver } from "./store.js";
import { assistantMessage, isAnswered, turnView, userMessage } from "./turns.js";

const NOT_FOR_VIDEO = "This model is not made for video, so it gets sampled frames as pictures.";

let turns = [];
let running = null; // an AbortController
let restoredTask = null;

const follow = followEnd(ui.scroller, ui.log);
const save = saver("chat", () => ({ turns, draft: draft(), task: restoredTask ?? ui.task.value }), ui.notice);

export async function restoreChat() {
  const saved = await restore("chat").catch(() => ({}));
  const isRead = (file) => file.content;
  const unanswered = saved.turns?.filter((turn) => !turn.ending && !isAnswered(turn)) ?? [];
  turns = saved.turns?.filter((turn) => !unanswered.includes(turn)) ?? [];
  for (const turn of turns) turn.ending ??= "stopped";
  ui.log.append(...turns.map((turn) => turnView(turn).node));
  for (const { text, files } of saved.draft ? [saved.draft, ...unanswered] : []) {
    putBack({ text, files: files.filter(isRead) });
  }
  restoredTask = saved.task;
  composer.addEventListener("change", save);
}

export function stopChat() {
  running?.abort();
}

async function answer(turn, signal, changed, model) {
  const earlier = turns.slice(0, -1).flatMap((each) => [userMessage(each), assistantMessage(each)]);
  const request = { model: turn.model, messages: [...earlier, userMessage(turn)] };
  const videos = turns.flatMap((each) => each.files).filter(isVideo);
  if (videos.length && !model.takes_video) turn.remark = NOT_FOR_VIDEO;
  changed();
  let ending;
  try {
    for await (const { choices, timings } of events(CHAT, request, signal)) {
      turn.answer += choices[0].delta.content ?? "";
      turn.reasoning += choices[0].delta.reasoning_content ?? "";
      [turn.timings, ending] = [timings, choices[0].finish_reason];
      changed();
    }
  } catch (error) {
    // A video is sent without its name, so the server knows it by its number.
    throw new Error(error.message.replace(/^Video (\d+)\b/, (words, number) => videos[number - 1]?.name ?? words));
  }
  return ending;
}

// In this question's files, or else in the latest of the conversation.
async function locate(turn, signal, changed) {
  const files = turn.files.length ? turn.files : turns.flatMap((each) => each.files).slice(-1);
  if (!files.length) throw new Error("Attach a picture first.");
  if (files.some(isVideo)) throw new Error("Boxes need a picture, not a video.");
  const phrases = (turn.task === "detect" ? turn.text.split(",") : [turn.text]).filter((phrase) => phrase.trim());
  if (turn.task === "ocr" && phrases.length) throw new Error("Reading all text takes no phrase. Or choose Find text.");
  if (turn.task !== "ocr" && !phrases.length) throw new Error("Say what to find.");
  let ending = "stop";
  for (const file of files) {
    for (const [index, page] of file.preview.chosen.entries()) {
      const drawn = index ? await preview(file, String(page), signal) : file.preview;
      const request = { model: turn.model, task: turn.task, phrases, image: file.content.url, page };
      const { objects, skipped, timings, finish_reason: reason } = await json("v1/locate", request, signal);
      const name = file.preview.kind === "document" ? `${file.name}, page ${page}` : file.name;
      turn.found.push({ name, preview: drawn, objects, skipped });
      [turn.timings, ending] = [timings, reason === "stop" ? ending : reason];
      changed();
    }
  }
  return ending;
}

async function send() {
  const task = ui.task.value;
  if (running || !models.current || !(ui.prompt.value.trim() || draft().files.length || task !== "chat")) return;
  const { text, files } = take();
  const model = models.current;
  const turn = { task, text: text.trim(), files, model: model.model_alias, answer: "", reasoning: "", found: [] };
  const { node, show } = turnView(turn);
  const { signal } = setRunning(new AbortController());
  let frame = 0;
  const changed = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(show);
    save();
  };
  turns.push(turn);
  ui.notice.textContent = "";
  ui.log.append(node);
  follow();
  changed();
  try {
    const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
    await Promise.race([Promise.all(files.map(prepare)), stopped]);
    signal.throwIfAborted();
    changed();
    turn.ending = await (task === "chat" ? answer : locate)(turn, signal, changed, model);
  } catch (error) {
    [turn.ending, turn.error] = signal.aborted ? ["stopped"] : ["error", error.message];
    if (!isAnswered(turn) && turns.includes(turn)) {
      turns.pop();
      node.remove();
      ui.notice.textContent = turn.error ?? "";
      putBack(turn);
    }
  }
  show();
  save();
  setRunning(null);
}

// Stop is beside Send and never in its place, where a double click would reach it.
function setRunning(controller) {
  if ([ui.send, ui.stop].includes(document.activeElement)) ui.prompt.focus();
  running = controller;
  ui.stop.hidden = !running;
  ui.send.disabled = Boolean(running);
  return running;
}

models.addEventListener("change", () => {
  ui.send.disabled = Boolean(running);
  if (ui.chatView.hidden) return;
  offerTasks(restoredTask);
  restoredTask = null;
});
ui.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
ui.stop.addEventListener("click", stopChat);
ui.clear.addEventListener("click", () => {
  stopChat();
  turns = [];
  ui.notice.textContent = "";
  ui.log.replaceChildren();
  ui.prompt.focus();
  save();
});
