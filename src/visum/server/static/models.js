// The connection: the key, and the menu of models. Listing and choosing load none.

import { getKey, json, server, setKey } from "./api.js";
import { element, ui } from "./dom.js";

const RETRY_MS = 1000;

// It signals "change" when the view has another `current` model, with that model's props.
export const models = Object.assign(new EventTarget(), { current: null });
let [listed, view] = [[], "chat"];

export async function connect() {
  try {
    const { data } = await json("v1/models");
    listed = await Promise.all(data.map(({ id }) => json(`props?model=${encodeURIComponent(id)}`)));
  } catch (error) {
    if (!listed.length) ui.model.options[0].text = error.code === 503 ? "Loading the model…" : "Not connected";
    if (error.code !== 401) setTimeout(connect, RETRY_MS);
    return;
  }
  server.limits = listed[0].limits;
  ui.unlock.hidden = true;
  ui.model.replaceChildren(...listed.map(({ model_alias: name }) => element("option", { value: name }, name)));
  ui.model.disabled = false;
  chooseFor(view);
  server.dispatchEvent(new Event("connected"));
}

// Each view remembers its own model. Documents begin with one that is made for them.
export function chooseFor(shown) {
  view = shown;
  const remembered = listed.find((model) => model.model_alias === localStorage.getItem(`visum-${view}-model`));
  const suited = listed.find((model) => view === "chat" || model.reads_documents);
  models.current = remembered ?? suited ?? listed[0] ?? null;
  if (!models.current) return;
  ui.model.value = models.current.model_alias;
  ui.model.title = models.current.family;
  models.dispatchEvent(new Event("change"));
}

ui.model.addEventListener("change", () => {
  localStorage.setItem(`visum-${view}-model`, ui.model.value);
  chooseFor(view);
});
server.addEventListener("locked", () => {
  ui.unlock.hidden = false;
  ui.locked.textContent = getKey() ? "The server does not accept that key." : "";
  ui.key.select();
  ui.key.focus();
});
ui.unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(ui.key.value.trim());
  connect();
});
