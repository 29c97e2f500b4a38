// A page that has been read: its picture with the boxes, beside its blocks and their Markdown.

import { figureView, markTogether, shapeView } from "./boxes.js";
import { element } from "./dom.js";
import { plainWords } from "./errors.js";

const FURNITURE = ["page_header", "page_footer", "watermark"]; // in no form of the text
const CHECKBOXES = { checkbox_selected: "☑", checkbox_unselected: "☐" };

// Blocks keep what Markdown cannot: their places, and a table's merged cells.
function content({ kind, text, level, marker, cells }) {
  if (kind === "heading") return element(`h${Math.min(level, 6)}`, {}, text);
  if (kind === "picture") return element("p", {}, "Figure");
  if (kind === "code" || kind === "formula") return element("pre", { tabIndex: 0 }, text);
  if (kind === "table") return table(cells ?? []);
  const lead = CHECKBOXES[kind] ?? (marker === "-" ? "•" : marker);
  return element("p", {}, lead && `${"    ".repeat(level ?? 0)}${lead} `, text);
}

function table(cells) {
  const node = element("table", { tabIndex: 0 });
  for (const { text, row, rows: rowSpan, columns: colSpan } of cells) {
    while (node.rows.length < row + rowSpan) node.insertRow();
    node.rows[row].append(element(row ? "td" : "th", { rowSpan, colSpan }, text));
  }
  return node;
}

// Before the page has been read, it has only its number and its `preview`.
export function sheetView({ page, preview, blocks, markdown, problem }) {
  const shapes = [];
  const views = (blocks ?? []).map((block) => {
    const view = element("div", { className: "block" }, content(block));
    const shape = block.box && preview && shapeView(block.box, preview);
    const nodes = shape ? [view, shape] : [view];
    for (const node of nodes) node.dataset.kind = FURNITURE.includes(block.kind) ? "furniture" : block.kind;
    markTogether(nodes);
    shapes.push(shape);
    return view;
  });
  const remark = problem
    ? element("p", { className: "error" }, `This page was not read well. ${plainWords(problem)}`)
    : !views.length && element("p", { className: "facts" }, blocks ? "This page is blank." : "Not read yet.");
  const source = element("pre", { className: "source" }, markdown);
  const words = element("div", { className: "words" }, remark, element("div", { className: "prose" }, views), source);
  const picture = preview?.image ? figureView(preview, `Page ${page}`, shapes) : element("div");
  const sheet = element("div", { className: "sheet" }, picture, words);
  return element("section", { ariaLabel: `Page ${page}` }, element("h2", {}, `Page ${page}`), sheet);
}
