// Boxes and points over the server's upright preview of a picture.

import { element } from "./dom.js";

const COLOURS = ["#d6204b", "#1463d6", "#0b7f43", "#9a36c9", "#b35300", "#007585"];
const MOST_LABELS = 100; // with more, there is room for none

export function pictureView({ image, width, height }, alt) {
  const picture = element("img", { src: image.url, alt, width, height });
  picture.style.setProperty("--ratio", width / height);
  return picture;
}

// `place` is a box or a point, in the pixels of a picture of this size.
export function shapeView(place, { width, height }) {
  const [left, top, right, bottom] = place.map((value, index) => (100 * value) / (index % 2 ? height : width));
  const shape = element("div", { className: place.length === 4 ? "shape" : "shape point" });
  Object.assign(shape.style, { left: `${left}%`, top: `${top}%` });
  if (place.length === 4) Object.assign(shape.style, { width: `${right - left}%`, height: `${bottom - top}%` });
  return shape;
}

export function figureView(preview, alt, overlays) {
  return element("figure", {}, pictureView(preview, alt), element("div", { ariaHidden: "true" }, overlays));
}

// Pointing at any of them marks them all.
export function markTogether(nodes) {
  const mark = ({ type }) => nodes.forEach((node) => node.classList.toggle("marked", type === "pointerenter"));
  for (const node of nodes) for (const type of ["pointerenter", "pointerleave"]) node.addEventListener(type, mark);
}

export const findingLine = ({ label, box, point }) => `${label}: ${(box ?? point).map(Math.round).join(", ")}`;

export function findingsView({ name, preview, objects, skipped }) {
  const shapes = objects.map(({ box, point }) => shapeView(box ?? point, preview));
  const labels = objects.map(({ label }) => element("span", { className: "label" }, label));
  const groups = Map.groupBy(objects.keys(), (index) => objects[index].label);
  const legend = [...groups].map(([label, members], order) => {
    const entry = element("li", {}, `${label || "found"}${members.length > 1 ? ` × ${members.length}` : ""}`);
    const nodes = [entry, ...members.flatMap((index) => [shapes[index], labels[index]])];
    for (const node of nodes) node.style.setProperty("--colour", COLOURS[order % COLOURS.length]);
    markTogether(nodes);
    return entry;
  });
  const figure = figureView(preview, name, [...shapes, ...(labels.length > MOST_LABELS ? [] : labels)]);
  const frame = element("div", { className: "frame" }, figure);
  if (labels.length <= MOST_LABELS) new ResizeObserver(() => placeLabels(frame, shapes, labels)).observe(figure);
  const summary = `${objects.length} found in ${name}${skipped.length ? `, and ${skipped.length} unreadable` : ""}`;
  const lines = element("ol", {}, objects.map((object) => element("li", {}, findingLine(object))));
  const details = element("details", {}, element("summary", {}, summary), lines);
  return element("div", { className: "findings" }, frame, element("ul", { className: "legend" }, legend), details);
}

// A label goes beside its shape, where it covers no shape and no other label. If there is no such place, it is left
// to the legend.
function placeLabels(frame, shapes, labels) {
  const [room, origin] = [frame.getBoundingClientRect(), frame.firstChild.getBoundingClientRect()];
  const taken = shapes.map((shape) => shape.getBoundingClientRect());
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const isFree = (spot) =>
    spot.left >= room.left && spot.right <= room.right && !taken.some((other) => overlap(spot, other));
  labels.forEach((label, index) => {
    const [{ left, top, right, bottom }, { width, height }] = [taken[index], label.getBoundingClientRect()];
    const rows = [top - height - 1, bottom + 1].flatMap((y) => [[left, y], [right - width, y]]);
    const corners = [...rows, [right + 1, top], [left - width - 1, top]];
    const spot = corners.map(([x, y]) => new DOMRect(x, y, width, height)).find(isFree);
    label.style.visibility = spot ? "visible" : "hidden";
    if (!spot) return;
    Object.assign(label.style, { left: `${spot.x - origin.x}px`, top: `${spot.y - origin.y}px` });
    taken.push(spot);
  });
}
