// Calls to the server. The key is kept for this tab only.

import { Problem } from "./errors.js";

export const server = Object.assign(new EventTarget(), { limits: {} }); // it signals "locked" when the key is refused

export const getKey = () => sessionStorage.getItem("visum-key");
export const setKey = (key) => sessionStorage.setItem("visum-key", key);

async function call(path, request, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares them with the key's UTF-8.
  if (getKey()) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(getKey()))}`;
  const body = JSON.stringify(request);
  // A browser that is still sending sees the server's refusal as a lost connection.
  if (body?.length > server.limits.body_bytes) throw new Problem({ code: 413 }, path);
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch(lost);
  if (response.ok) return response;
  if (response.status === 401) server.dispatchEvent(new Event("locked"));
  throw new Problem((await response.json().catch(lost)).error, path);
}

function lost() {
  throw new Problem({ message: "The server cannot be reached. Check that it is running." });
}

export async function json(path, request, signal) {
  return (await call(path, request, signal)).json().catch(lost);
}

export async function* events(path, request, signal) {
  const response = await call(path, { ...request, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) lost();
    const texts = (pending + value).split("\n\n");
    pending = texts.pop();
    for (const text of texts.filter((text) => text.startsWith("data: "))) {
      if (text === "data: [DONE]") return;
      const event = JSON.parse(text.slice("data: ".length));
      if (event.error) throw new Problem(event.error, path);
      yield event;
    }
  }
}
