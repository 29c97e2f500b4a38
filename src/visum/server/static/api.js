// Calls to the server. The key is kept for this tab only.

export class ApiError extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

export function setKey(key) {
  sessionStorage.setItem("visum-key", key);
}

export async function call(path, body, signal) {
  const key = sessionStorage.getItem("visum-key");
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares them with the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (!response.ok) throw new ApiError((await response.json()).error);
  return response;
}

export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new ApiError({ message: "the connection closed before the answer ended." });
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}
