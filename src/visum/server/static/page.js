// The two views, and what goes to whichever is shown: dropped and pasted files, and the Escape key.

import { server } from "./api.js";
import { restoreChat, stopChat } from "./chat.js";
import { attach } from "./composer.js";
import { ui } from "./dom.js";
import { chooseFor, connect } from "./models.js";
import { openDocument, restoreDocument, stopReading } from "./reader.js";

const VIEWS = {
  chat: { node: ui.chatView, first: ui.prompt, take: attach, stop: stopChat },
  document: { node: ui.documentView, first: ui.open, take: openDocument, stop: stopReading },
};
const shown = () => (location.hash === "#document" ? "document" : "chat");

function showView() {
  for (const [name, { node }] of Object.entries(VIEWS)) {
    node.hidden = name !== shown();
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = node.hidden ? null : "page";
  }
  ui.clear.hidden = ui.chatView.hidden;
  chooseFor(shown());
  VIEWS[shown()].first.focus();
}

addEventListener("hashchange", showView);
// Firefox fails a running request as the page unloads, which would be stored as an error.
addEventListener("beforeunload", () => Object.values(VIEWS).forEach((view) => view.stop()));
server.addEventListener("connected", () => {
  ui.notice.textContent = ui.documentNotice.textContent = "";
  VIEWS[shown()].first.focus();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) VIEWS[shown()].stop();
});
document.addEventListener("paste", (event) => {
  const [files, text] = [[...event.clipboardData.files], event.clipboardData.getData("text/plain")];
  if (!files.length) return;
  event.preventDefault();
  // A file manager copies the files' names or paths as the text.
  const isName = (line) => files.some((file) => line.split(/[\\/]/).at(-1) === file.name);
  VIEWS[shown()].take(files, text.trim().split(/[\r\n]+/).every(isName) ? "" : text);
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
  VIEWS[shown()].take([...event.dataTransfer.files]);
});

await Promise.all([restoreChat(), restoreDocument()]);
showView();
connect();
