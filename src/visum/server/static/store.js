// What survives a reload, in IndexedDB. Each view has a store, with its state and each of its files as a record.

const STORES = ["chat", "document"];
const STATE = "state";
const SAVE_MS = 300;

const finished = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = reject;
  });

async function transaction(name, mode) {
  const opening = indexedDB.open("visum");
  opening.onupgradeneeded = () => STORES.forEach((store) => opening.result.createObjectStore(store));
  const database = await finished(opening);
  const begun = database.transaction(name, mode);
  database.close(); // once the transaction has ended
  return begun;
}

// A data URL that is written once, however often the state around it is.
export const held = (url) => ({ id: crypto.getRandomValues(new Uint32Array(3)).join("-"), url });

export async function restore(name) {
  const store = (await transaction(name, "readonly")).objectStore(name);
  const [keys, values] = await Promise.all([finished(store.getAllKeys()), finished(store.getAll())]);
  const records = new Map(keys.map((key, index) => [key, values[index]]));
  return JSON.parse(records.get(STATE) ?? "{}", function (key, value) {
    return key === "url" ? records.get(this.id) : value;
  });
}

// One transaction, so that the state and its files agree even if two tabs write.
async function write(name, state) {
  const urls = new Map();
  const text = JSON.stringify(state, function (key, value) {
    if (key === "url") urls.set(this.id, value);
    return key === "url" ? null : value;
  });
  const writing = await transaction(name, "readwrite");
  const store = writing.objectStore(name);
  for (const key of await finished(store.getAllKeys())) if (!urls.delete(key)) store.delete(key);
  for (const [id, url] of urls) store.put(url, id);
  store.put(text, STATE);
  await finished(writing);
}

// Returns a function that saves at once, and then at most every SAVE_MS for as long as it is called.
export function saver(name, getState, notice) {
  let [wanted, saving, warned] = [false, false, false];
  return async () => {
    wanted = true;
    if (saving) return;
    saving = true;
    while (wanted) {
      wanted = false;
      await write(name, getState()).catch(() => {
        if (!warned) notice.textContent = `The browser will not store this ${name}, so a reload would lose it.`;
        warned = true;
      });
      await new Promise((resolve) => setTimeout(resolve, SAVE_MS));
    }
    saving = false;
  };
}
