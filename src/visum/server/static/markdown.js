// Markdown as chat models write it, as elements. Any text is accepted, so an answer can be shown while it arrives.

import { element } from "./dom.js";
import { inline } from "./inline.js";

const DEEPEST = 16; // of lists and quotes
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:([-*+])|(\d{1,9})[.)]) +(?=\S)/;
const ALIGNMENT = /^:?-+:?$/;

export const markdown = (text) => blocks(text.replace(/\r\n?/g, "\n").split("\n"), 0);

// A reader gives an element, and the index of the line after it.
function blocks(lines, depth) {
  const nodes = [];
  for (let at = 0, node; at < lines.length; nodes.push(node)) {
    [node, at] = lines[at].trim() ? (readerAt(lines, at, depth) ?? paragraph)(lines, at, depth) : [null, at + 1];
  }
  return nodes.filter(Boolean);
}

function readerAt(lines, at, depth) {
  if (FENCE.test(lines[at])) return code;
  if (HEADING.test(lines[at])) return heading;
  if (RULE.test(lines[at])) return () => [element("hr"), at + 1];
  if (depth < DEEPEST && QUOTE.test(lines[at])) return quote;
  if (depth < DEEPEST && ITEM.test(lines[at])) return list;
  if (lines[at].includes("|") && isAlignments(lines[at + 1] ?? "")) return table;
}

function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (lines, width) => lines.map((line) => line.slice(Math.min(width, indentOf(line))));

function paragraph(lines, at, depth) {
  const end = endOf(lines, at + 1, (line, index) => line.trim() && !readerAt(lines, index, depth));
  return [element("p", {}, inline(lines.slice(at, end).join("\n").trimEnd())), end];
}

function code(lines, at) {
  const [, indent, fence] = lines[at].match(FENCE);
  const end = endOf(lines, at + 1, (line) => !(line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim())));
  const text = dedent(lines.slice(at + 1, end), indent.length).join("\n");
  return [element("pre", { tabIndex: 0 }, element("code", {}, text)), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING);
  return [element(`h${marks.length}`, {}, inline(text.trim())), at + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inside = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, blocks(inside, depth + 1)), end];
}

// Two spaces nest under any marker, which is fewer than CommonMark asks for and as many as models write.
function list(lines, at, depth) {
  const [, , bullet, start] = lines[at].match(ITEM);
  const items = [];
  for (let item; (item = lines[at]?.match(ITEM)) && item[2] === bullet && !RULE.test(lines[at]); ) {
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) >= item[1].length + 2);
    const inside = [lines[at].slice(item[0].length), ...dedent(lines.slice(at + 1, end), item[0].length)];
    items.push(element("li", {}, blocks(inside, depth + 1)));
    at = end;
  }
  return [bullet ? element("ul", {}, items) : element("ol", { start }, items), at];
}

function cells(line) {
  const texts = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return texts.map((text) => text.trim().replaceAll("\\|", "|"));
}

const isAlignments = (line) => line.includes("|") && cells(line).every((text) => ALIGNMENT.test(text));

function table(lines, at) {
  const sides = cells(lines[at + 1]).map((text) => (!text.endsWith(":") ? "" : text[0] === ":" ? "center" : "right"));
  const cell = (tag) => (text, column) => element(tag, { className: sides[column] ?? "" }, inline(text));
  const row = (tag) => (line) => element("tr", {}, cells(line).map(cell(tag)));
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = element("tbody", {}, lines.slice(at + 2, end).map(row("td")));
  return [element("table", { tabIndex: 0 }, element("thead", {}, row("th")(lines[at])), body), end];
}
