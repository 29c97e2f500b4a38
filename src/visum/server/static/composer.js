// The box in which the next question is put together. It signals "change" to the draft.

import { server } from "./api.js";
import { pictureView } from "./boxes.js";
import { arrange, chooseFiles, element, ui } from "./dom.js";
import { caption, isVideo, newFile, prepare } from "./files.js";
import { models } from "./models.js";

export const composer = new EventTarget();
let files = [];
let tasksOf = null; // the model whose tasks are on offer

export const draft = () => ({ text: ui.prompt.value, files });

export function take() {
  const taken = draft();
  [ui.prompt.value, files] = ["", []];
  show();
  return taken;
}

// It goes before anything that has been typed or attached since.
export function putBack(question) {
  ui.prompt.value = [question.text, ui.prompt.value].filter(Boolean).join("\n");
  files = [...question.files, ...files];
  show();
}

export function attach(sources, text = "") {
  const added = sources.map(newFile);
  files = [...files, ...added];
  if (text) ui.prompt.setRangeText(text, ui.prompt.selectionStart, ui.prompt.selectionEnd, "end");
  ui.notice.textContent = "";
  ui.prompt.focus();
  show();
  ui.attached.scrollLeft = ui.attached.scrollWidth;
  added.forEach(refresh);
}

async function refresh(file) {
  try {
    await prepare(file);
  } catch (error) {
    if (files.includes(file)) ui.notice.textContent = `${ui.notice.textContent} ${error.message}`.trim();
  }
  show();
}

const chips = new WeakMap(); // one of them may have the focus, so they are not made again

function show() {
  files = files.filter((file) => !file.refusal);
  const wanted = files.map((file) => chips.get(file) ?? chips.set(file, chip(file)).get(file));
  arrange(ui.attached, wanted);
  const { scrollLeft, scrollWidth, clientWidth } = ui.attached;
  for (const file of files) fill(chips.get(file), file);
  if (scrollWidth - scrollLeft - clientWidth < 8) ui.attached.scrollLeft = ui.attached.scrollWidth; // a chip may grow
  composer.dispatchEvent(new Event("change"));
}

function chip(file) {
  const pages = element("input", { value: file.pages, placeholder: "all", ariaLabel: `Pages of ${file.name}` });
  pages.addEventListener("input", () => (file.pages = pages.value));
  pages.addEventListener("change", () => {
    ui.notice.textContent = "";
    refresh(file);
  });
  pages.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    ui.prompt.focus();
  });
  const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "✕");
  remove.addEventListener("click", () => {
    files = files.filter((other) => other !== file);
    show();
    ui.prompt.focus();
  });
  const choice = element("label", {}, "Pages", pages, element("span"));
  const words = element("div", {}, element("p", { className: "name" }), choice);
  return element("li", {}, element("div", { className: "thumbnail" }), words, remove);
}

function fill(item, file) {
  const { preview } = file;
  item.ariaBusy = String(!preview);
  item.querySelector(".thumbnail").replaceChildren(preview?.image ? pictureView(preview, "") : "…");
  item.querySelector(".name").textContent = isVideo(file) ? caption(file) : file.name;
  item.querySelector("label").hidden = !(preview?.page_count > 1);
  item.querySelector("label span").textContent = `of ${preview?.page_count}`;
}

function setTask(task) {
  const offered = [...ui.task.options].some((option) => option.value === task && !option.disabled);
  ui.task.value = offered ? task : tasksOf.default_task;
  ui.prompt.placeholder = ui.task.selectedOptions[0].dataset.hint;
}

// The task stays only if the model does.
export function offerTasks(chosen) {
  if (tasksOf?.model_alias === models.current.model_alias) return;
  tasksOf = models.current;
  const tasks = ["chat", ...tasksOf.locate_tasks];
  for (const option of ui.task.options) option.disabled = option.hidden = !tasks.includes(option.value);
  ui.task.hidden = !tasksOf.locates;
  setTask(chosen);
}

// A missing key or a reload may have come between a file and its preview.
server.addEventListener("connected", () => files.filter((file) => !file.preview).forEach(refresh));
chooseFiles(ui.attach, ui.files, attach);
// The second click of a double click passes through the disabled Send, and would take the focus from the question.
ui.send.parentNode.addEventListener("mousedown", (event) => {
  if (event.target === event.currentTarget) event.preventDefault();
});
ui.task.addEventListener("change", () => setTask(ui.task.value));
ui.composer.addEventListener("input", () => composer.dispatchEvent(new Event("change")));
ui.prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.composer.requestSubmit();
});
