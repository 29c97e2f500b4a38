// The user's files. The server says what each one is and draws it, since it knows formats and rotations that browsers
// do not. A file is { name, pages, content, preview }, and gets the last two from `prepare`.

import { json, server } from "./api.js";
import { Problem } from "./errors.js";
import { held } from "./store.js";

const sources = new WeakMap(); // the browser's File for each
let queue = Promise.resolve(); // one at a time, in order

export function newFile(source) {
  const file = { name: source.name, pages: "" };
  sources.set(file, source);
  return file;
}

// Resolves once the file has been read, and has the preview of its present choice of pages.
// A file that can never be sent keeps the error as its `refusal`.
export function prepare(file) {
  const prepared = queue.then(async () => {
    if (file.refusal) throw file.refusal;
    try {
      file.content ??= held(await dataUrl(sources.get(file)));
      while (file.preview?.pages !== file.pages) file.preview = await preview(file, file.pages);
    } catch (error) {
      if (!file.preview && [400, 413].includes(error.code)) file.refusal = error;
      throw error;
    }
  });
  queue = prepared.catch(() => {});
  return prepared;
}

function dataUrl(source) {
  return new Promise((resolve, reject) => {
    const refuse = (cause) => reject(new Problem({ message: `${source.name} ${cause}`, code: 400 }));
    const most = server.limits.body_bytes * 0.75; // base64 takes four bytes for three
    if (source.size > most) return refuse(`is over the limit of ${Math.floor(most / 1e6)} MB. Shrink it or split it.`);
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => refuse("cannot be read. Attach files, not folders.");
    reader.readAsDataURL(source);
  });
}

// The first of these pages, and the numbers of them all as `chosen`.
export async function preview(file, pages, signal) {
  const drawn = await json("preview", { file: fileField(file, pages) }, signal);
  return { ...drawn, image: drawn.image && held(drawn.image), pages };
}

export function fileField({ name, content }, pages) {
  return { filename: name, file_data: content.url, pages: pages.trim() || undefined };
}

export const isVideo = ({ preview }) => preview?.kind === "video";

export function caption({ name, pages, preview }) {
  if (isVideo({ preview })) return `${name}, ${preview.seconds.toFixed(1)} s of video`;
  if (preview?.kind !== "document") return name;
  const [chosen, count] = [preview.chosen, preview.page_count];
  if (chosen.length === 1) return `${name}, page ${chosen[0]} of ${count}`;
  return chosen.length === count ? `${name}, all ${count} pages` : `${name}, pages ${pages.trim()} of ${count}`;
}
