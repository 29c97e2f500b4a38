// The document view. Pages that have been read stay until another file is opened, so a reading can be taken up again.

import { events } from "./api.js";
import { sheetView } from "./blocks.js";
import { arrange, chooseFiles, element, ui } from "./dom.js";
import { fileField, isVideo, newFile, prepare } from "./files.js";
import { models } from "./models.js";
import { held, restore, saver } from "./store.js";

let file = null;
let pages = []; // those that have been read, in order
let running = null; // an AbortController
let progress = "";

const save = saver("document", () => ({ file, pages }), ui.documentNotice);
const views = new WeakMap();

export async function restoreDocument() {
  const saved = await restore("document").catch(() => ({}));
  if (saved.file?.content) ({ file, pages } = saved);
  ui.pages.value = file?.pages ?? "";
  show();
}

export function stopReading() {
  running?.abort();
}

// A file that is refused takes nothing away.
export async function openDocument([source, ...others]) {
  const opened = newFile(source);
  [ui.documentNotice.textContent, progress] = ["", `Opening ${source.name}…`];
  show();
  try {
    if (others.length) throw new Error("Open one document at a time.");
    await prepare(opened);
    if (isVideo(opened)) throw new Error(`${source.name} is a video. Ask about it in the chat.`);
    stopReading();
    [file, pages, running, ui.pages.value] = [opened, [], null, ""];
  } catch (error) {
    ui.documentNotice.textContent = error.message;
  }
  progress = "";
  show();
  save();
  if (file === opened) (ui.pagesField.hidden ? ui.read : ui.pages).focus();
}

async function read() {
  if (running || !file || !models.current) return;
  const [source, controller, model] = [file, new AbortController(), models.current.model_alias];
  [running, file.pages, ui.documentNotice.textContent, progress] = [controller, ui.pages.value, "", "Reading…"];
  show();
  let [done, wanted, outcome] = [0, 0, "Read"];
  const count = () => `${done} of ${wanted} ${wanted === 1 ? "page" : "pages"}`;
  try {
    await prepare(source);
    wanted = source.preview.chosen.length;
    show();
    const request = { model, file: fileField(source, source.pages), previews: true };
    for await (const { image, ...page } of events("v1/read", request, controller.signal)) {
      controller.signal.throwIfAborted();
      page.preview = image && { image: held(image), width: page.width, height: page.height };
      pages = [...pages.filter((other) => other.page !== page.page), page].sort((a, b) => a.page - b.page);
      done++;
      progress = `Reading… ${count()} done`;
      show();
      save();
    }
  } catch (error) {
    outcome = "Stopped after";
    if (!controller.signal.aborted) ui.documentNotice.textContent = error.message;
  }
  if (running !== controller) return;
  const bad = pages.filter((page) => page.problem).map((page) => page.page);
  progress = wanted ? `${outcome} ${count()}.${bad.length ? ` Not read well: ${bad.join(", ")}.` : ""}` : "";
  running = null;
  show();
  save();
}

function show() {
  const { preview } = file ?? {};
  const onHalt = document.activeElement === ui.halt;
  ui.documentName.textContent = file?.name ?? "";
  ui.pagesField.hidden = !(preview?.page_count > 1);
  ui.pageCount.textContent = `of ${preview?.page_count}`;
  ui.read.disabled = Boolean(running) || !file || !models.current;
  ui.halt.hidden = !running;
  ui.results.hidden = !pages.length;
  const unsuited = models.current?.reads_documents === false;
  const hint = unsuited ? "This model is not made for documents: expect mistakes, and no boxes." : "";
  ui.progress.textContent = progress || hint;
  ui.progress.classList.toggle("working", Boolean(running));
  if (onHalt && !running) ui.read.focus();

  const sheets = pages.map((page) => views.get(page) ?? views.set(page, sheetView(page)).get(page));
  if (preview && !pages.length) sheets.push(sheetView({ page: preview.chosen[0], preview }));
  arrange(ui.sheets, sheets);
}

function download(suffix, type, text) {
  const href = URL.createObjectURL(new Blob([`${text}\n`], { type }));
  element("a", { href, download: file.name.replace(/(\.[^.]*)?$/, suffix) }).click();
  URL.revokeObjectURL(href);
}

chooseFiles(ui.open, ui.source, openDocument);
models.addEventListener("change", show);
ui.reading.addEventListener("submit", (event) => {
  event.preventDefault();
  read();
});
ui.halt.addEventListener("click", stopReading);
ui.saveMarkdown.addEventListener("click", () => {
  download(".md", "text/markdown", pages.map((page) => page.markdown).filter(Boolean).join("\n\n"));
});
ui.saveJson.addEventListener("click", () => {
  const read = { file: file.name, pages: pages.map(({ preview, ...page }) => page) };
  download(".json", "application/json", JSON.stringify(read));
});
