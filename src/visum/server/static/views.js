// The page's elements. Every string goes in as a text node, never as HTML.

const COLOURS = ["#d6204b", "#1463d6", "#0b7f43", "#9a36c9", "#b35300", "#007585"];

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A PDF, or a picture that this browser cannot draw, shows as its name.
export function preview({ name, url }) {
  const label = element("span", { className: "document" }, name);
  if (url.startsWith("data:application/pdf")) return label;
  const image = element("img", { src: url, alt: name });
  image.addEventListener("error", () => image.replaceWith(label));
  return image;
}

export function reasoningView() {
  return element("details", { className: "reasoning" }, element("summary", {}, "Thinking"), element("p"));
}

export function timingsLine(timings, finishReason) {
  const cached = timings.cache_n ? ` (${timings.cache_n} cached)` : "";
  const facts = [
    `Prompt: ${timings.prompt_n + timings.cache_n} tokens${cached} in ${(timings.prompt_ms / 1000).toFixed(2)} s`,
    `Answer: ${timings.predicted_n} tokens at ${timings.predicted_per_second.toFixed(0)} a second`,
  ];
  if (finishReason === "length") facts.push("Cut short");
  return element("p", { className: "timings" }, facts.join(" · "));
}

export function findingsView(picture, { objects, width, height, skipped }) {
  const labels = [...new Set(objects.map((object) => object.label))];
  const shapes = objects.map(({ label, box, point }) => {
    const [left, top, right, bottom] = box ?? point;
    const shape = element("div", { className: box ? "shape" : "shape point" }, element("span", {}, label));
    shape.classList.toggle("right", left > 0.75 * width);
    shape.style.setProperty("--colour", COLOURS[labels.indexOf(label) % COLOURS.length]);
    shape.style.left = `${(100 * left) / width}%`;
    shape.style.top = `${(100 * top) / height}%`;
    if (box) {
      shape.style.width = `${(100 * (right - left)) / width}%`;
      shape.style.height = `${(100 * (bottom - top)) / height}%`;
    }
    return shape;
  });
  const image = element("img", { src: picture.url, alt: picture.name });
  const figure = element("figure", {}, image, element("div", { ariaHidden: "true" }, ...shapes));
  image.addEventListener("error", () => figure.remove());

  const rows = objects.map(({ label, box, point }) =>
    element("li", {}, `${label}: ${(box ?? point).map(Math.round).join(", ")}`),
  );
  const unread = skipped.length ? `, and ${skipped.length} unreadable` : "";
  const summary = element("summary", {}, `${objects.length} found${unread}`);
  return [figure, element("details", {}, summary, element("ol", { className: "findings" }, ...rows))];
}
