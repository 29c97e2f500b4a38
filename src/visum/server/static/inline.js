// Markdown within a paragraph, as elements. HTML in it is text, and a picture is only a link, so nothing is fetched.

import { element } from "./dom.js";

// Every repeat that can fail is bounded, so the time is linear in the text.
const TOKEN = new RegExp(
  [
    /\$\$[^$]{1,2000}\$\$|\$[^\s$](?:[^$\n]{0,500}[^\s$])?\$(?!\d)/, // formulas
    /\\\(.{1,500}?\\\)|\\\[\s[^]{1,2000}?\\\]/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[^]{0,2000}?[^`])\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /<(?<address>https?:\/\/[^\s<>]{1,2000})>/,
    /(?<run>\*+|_+|~+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const MOST_OPEN = 32; // emphases that wait for their ends

export function inline(text) {
  const [nodes, open] = [[], []];
  let done = 0;
  for (const match of text.matchAll(TOKEN)) {
    const { escaped, code, label, target, address, run } = match.groups;
    nodes.push(text.slice(done, match.index));
    done = match.index + match[0].length;
    if (run) emphasise(nodes, open, run, text[match.index - 1] ?? " ", text[done] ?? " ");
    else if (code) nodes.push(element("code", {}, code.replace(/^ (.*\S.*) $/, "$1")));
    else if (address) nodes.push(link(address, address));
    else if (/^https?:\/\//i.test(target)) nodes.push(link(target, label ? inline(label) : target));
    else nodes.push(escaped ?? match[0]); // a formula's backslashes and stars are LaTeX's
  }
  return [...nodes, text.slice(done)];
}

function link(href, content) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}

// CommonMark's rule for whether a run of marks leans on the character at one side of it.
function leansOn(near, far) {
  return /\S/.test(near) && (!/[\p{P}\p{S}]/u.test(near) || /[\s\p{P}\p{S}]/u.test(far));
}

// `open` holds the places in `nodes` of the runs that may yet be closed. Until then they are text.
function emphasise(nodes, open, run, before, after) {
  const isMark = run[0] === "~" ? run.length === 2 : run.length <= 3;
  const inWord = (character) => run[0] === "_" && /[\p{L}\p{N}]/u.test(character);
  while (isMark && run && leansOn(before, after) && !inWord(after)) {
    const depth = open.findLastIndex((place) => nodes[place][0] === run[0]);
    if (depth < 0) break;
    const place = open[depth];
    const used = Math.min(2, run.length, nodes[place].length);
    const tag = run[0] === "~" ? "s" : used === 2 ? "strong" : "em";
    nodes.push(element(tag, {}, nodes.splice(place + 1)));
    [nodes[place], run] = [nodes[place].slice(used), run.slice(used)];
    open.length = nodes[place] ? depth + 1 : depth;
  }
  if (isMark && run && leansOn(after, before) && !inWord(before) && open.length < MOST_OPEN) open.push(nodes.length);
  nodes.push(run);
}
