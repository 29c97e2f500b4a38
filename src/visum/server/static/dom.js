// The page's elements. Every string goes in as a text node, never as HTML.

export const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

// Children that have not changed stay, and with them the reader's selection and focus.
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// The same for children that are kept from call to call. Those that stay are not even moved.
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

// Keeps the end in view, whatever changes size, until the reader scrolls up or unfolds something.
// Returns a function that follows again.
export function followEnd(scroller, content) {
  let [following, top] = [true, 0];
  const atEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  const follow = () => {
    following = true;
    scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
  };
  scroller.addEventListener("scroll", () => {
    following = atEnd() || (following && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  });
  content.addEventListener("click", ({ target }) => {
    following &&= !target.closest("summary") || Boolean(target.closest("[aria-busy=true]"));
  });
  const observer = new ResizeObserver(() => following && follow());
  observer.observe(scroller);
  observer.observe(content);
  return follow;
}

export function chooseFiles(button, input, take) {
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    if (input.files.length) take([...input.files]);
    input.value = "";
  });
}
