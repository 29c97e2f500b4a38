import { ApiError, call, chunks, setKey } from "./api.js";
import { element, findingsView, preview, reasoningView, timingsLine } from "./views.js";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

let props = null;
let messages = [];
let attached = []; // each { name, url }
let lastPicture = null; // a further search needs no new picture
let running = null; // an AbortController

const task = () => (props?.locates ? ui.task.value : "chat");
const explain = (error) => (error instanceof ApiError ? `Error: ${error.message}` : "The server cannot be reached.");

async function connect() {
  try {
    props = await (await call("props")).json();
  } catch (error) {
    ui.model.textContent = error.code === 503 ? "Loading the model…" : "Not connected";
    ui.unlock.hidden = error.code !== 401;
    ui.notice.textContent = error.code === 401 && ui.key.value ? "That key is wrong." : "";
    if (error.code === 401) ui.key.focus();
    else setTimeout(connect, 1000);
    return;
  }
  ui.model.textContent = `${props.model_alias} · ${props.backend.decode}`;
  ui.notice.textContent = "";
  ui.unlock.hidden = true;
  ui.task.hidden = !props.locates;
  const tasks = [...props.locate_tasks, "chat"];
  for (const option of ui.task.options) option.disabled = option.hidden = !tasks.includes(option.value);
  ui.task.value = props.default_task;
  ui.send.disabled = false;
  showHint();
  ui.prompt.focus();
}

function showHint() {
  ui.prompt.placeholder = ui.task.querySelector(`[value=${task()}]`).dataset.hint;
}

function showAttached() {
  const items = attached.map((file) => {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "✕");
    remove.addEventListener("click", () => {
      attached = attached.filter((other) => other !== file);
      showAttached();
      ui.prompt.focus();
    });
    return element("li", {}, preview(file), remove);
  });
  ui.attached.replaceChildren(...items);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  ui.notice.textContent = "";
  for (const file of files) {
    if ((file.size * 4) / 3 > props?.limits.body_bytes) {
      ui.notice.textContent = `${file.name} is too large to send. Scale it down or split it.`;
      continue;
    }
    try {
      attached.push({ name: file.name, url: await dataUrl(file) });
    } catch {
      ui.notice.textContent = `${file.name} cannot be read. Attach files, not folders.`;
    }
  }
  showAttached();
  ui.prompt.focus();
}

// The view follows new text only while the reader is at the end.
function following(change) {
  const atEnd = ui.scroller.scrollHeight - ui.scroller.scrollTop - ui.scroller.clientHeight < 60;
  change();
  if (atEnd) ui.scroller.scrollTop = ui.scroller.scrollHeight;
}

async function chat(text, files, reply, signal) {
  const parts = files.map(({ name, url }) => ({ type: "file", file: { filename: name, file_data: url } }));
  const turn = { role: "user", content: [...parts, { type: "text", text }] };
  const history = messages;
  const shown = reply.querySelector(".text");
  const folded = reasoningView();
  let [answer, reasoning] = ["", ""];
  try {
    const response = await call("v1/chat/completions", { messages: [...history, turn], stream: true }, signal);
    for await (const { choices, timings } of chunks(response)) {
      answer += choices[0].delta.content ?? "";
      reasoning += choices[0].delta.reasoning_content ?? "";
      following(() => {
        if (reasoning && !folded.isConnected) shown.before(folded);
        folded.lastChild.textContent = reasoning;
        shown.textContent = answer.trimStart();
        if (timings) reply.append(timingsLine(timings, choices[0].finish_reason));
      });
    }
  } finally {
    if (answer) history.push(turn, { role: "assistant", content: answer, reasoning_content: reasoning || undefined });
  }
}

async function locate(text, files, reply, signal) {
  const phrases = (task() === "detect" ? text.split(",") : [text]).filter((phrase) => phrase.trim());
  const body = { task: task(), phrases: task() === "ocr" ? [] : phrases };
  for (const picture of files.length ? files : [lastPicture]) {
    const found = await (await call("v1/locate", { ...body, image: picture.url }, signal)).json();
    lastPicture = picture;
    const view = [...findingsView(picture, found), timingsLine(found.timings, found.finish_reason)];
    await view[0].querySelector("img").decode().catch(() => {}); // its height must be known before scrolling
    following(() => reply.querySelector(".text").before(...view));
  }
}

async function send() {
  const [text, files, locating] = [ui.prompt.value.trim(), attached, task() !== "chat"];
  if (running || !props || !(text || files.length || locating)) return;
  ui.notice.textContent = locating && !(files.length || lastPicture) ? "Attach a picture first." : "";
  if (ui.notice.textContent) return;

  const question = element("article", { className: "user", ariaLabel: "You" });
  const pictures = { className: locating ? "pictures small" : "pictures" };
  if (files.length) question.append(element("div", pictures, ...files.map(preview)));
  const asked = locating ? [ui.task.selectedOptions[0].text, text].filter(Boolean).join(": ") : text;
  if (asked) question.append(element("p", { className: "text" }, asked));
  const reply = element("article", { className: "assistant", ariaLabel: "Answer", ariaBusy: "true" });
  reply.append(element("p", { className: "text" }));
  ui.log.append(question, reply);
  [ui.prompt.value, attached] = ["", []];
  showAttached();
  setRunning(new AbortController());
  await Promise.allSettled([...question.querySelectorAll("img")].map((image) => image.decode()));
  ui.scroller.scrollTop = ui.scroller.scrollHeight;

  const { signal } = running;
  try {
    await (locating ? locate : chat)(text, files, reply, signal);
  } catch (error) {
    const [className, message] = signal.aborted ? ["timings", "Stopped"] : ["error", explain(error)];
    following(() => reply.append(element("p", { className }, message)));
    // A question that got no answer is not in the conversation, so it goes back to be corrected.
    const unanswered = reply.isConnected && !reply.querySelector(".text").textContent;
    if (unanswered && !ui.prompt.value && !attached.length) {
      [ui.prompt.value, attached] = [text, files];
      showAttached();
    }
  } finally {
    reply.ariaBusy = "false";
    setRunning(null);
  }
}

function setRunning(controller) {
  const onButton = [ui.send, ui.stop].includes(document.activeElement);
  running = controller;
  ui.stop.hidden = !running;
  ui.send.hidden = Boolean(running);
  if (onButton) ui.prompt.focus();
}

ui.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
ui.prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
ui.unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(ui.key.value.trim());
  connect();
});
ui.clear.addEventListener("click", () => {
  running?.abort();
  [messages, lastPicture, ui.notice.textContent] = [[], null, ""];
  ui.log.replaceChildren();
  ui.prompt.focus();
});
ui.stop.addEventListener("click", () => running?.abort());
ui.task.addEventListener("change", showHint);
ui.attach.addEventListener("click", () => ui.files.click());
ui.files.addEventListener("change", () => {
  attach([...ui.files.files]);
  ui.files.value = "";
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
});
document.addEventListener("paste", (event) => {
  if (!event.clipboardData.files.length) return;
  event.preventDefault();
  attach([...event.clipboardData.files]);
});
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  document.body.classList.remove("dragging");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});

connect();
