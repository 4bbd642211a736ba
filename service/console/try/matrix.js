// A tensor as a table or as a heat map. Its leading axes are stacked into rows.

import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { scroller } from "../lib/widgets.js";

const MAX_ROWS = 100;
const MAX_COLUMNS = 40;
const MAX_PIXELS = 512;
const [NEGATIVE, POSITIVE, NOT_FINITE] = [[235, 120, 40], [91, 91, 214], [128, 128, 128]];

const range = (length) => Array.from({ length }, (_, i) => i);
const real = (value) => (Array.isArray(value) ? Math.hypot(...value) : Number(value));

function extents({ shape, size }) {
  const columns = shape.at(-1) ?? 1;
  return [size / columns, columns];
}

function largest({ size, at }) {
  let most = 0;
  for (let i = 0; i < size; i++) {
    const magnitude = Math.abs(real(at(i)));
    if (magnitude > most && magnitude < Infinity) most = magnitude;
  }
  return most || 1;
}

/** Zero is transparent, so that the scale suits a light page and a dark one. */
function colour(value, most) {
  if (!Number.isFinite(value)) return [...NOT_FINITE, 1];
  return [...(value < 0 ? NEGATIVE : POSITIVE), Math.abs(value) / most];
}

function rowName(row, shape) {
  const indices = [];
  for (const extent of shape.slice(0, -1).reverse()) {
    indices.unshift(row % extent);
    row = Math.floor(row / extent);
  }
  return indices.join(", ");
}

export function asTable(tensor) {
  const [rows, columns] = extents(tensor);
  const [ys, xs] = [range(Math.min(rows, MAX_ROWS)), range(Math.min(columns, MAX_COLUMNS))];
  const most = largest(tensor);
  const cell = (value) => {
    const [r, g, b, alpha] = colour(real(value), most);
    const style = { background: `rgb(${r} ${g} ${b} / ${0.25 * alpha})` };
    return h("td", { style, title: number(value, 17) }, number(value));
  };
  const head = h("tr", h("td"), xs.map((x) => h("th", { scope: "col" }, x)));
  const body = ys.map((y) =>
    h("tr", h("th", { scope: "row" }, rowName(y, tensor.shape)), xs.map((x) => cell(tensor.at(y * columns + x)))),
  );
  const isCut = ys.length < rows || xs.length < columns;
  return [
    scroller(tensor.name, h("table", { class: "matrix" }, h("thead", head), h("tbody", body))),
    isCut && h("p", { class: "note" }, `The first ${ys.length} × ${xs.length}. The saved file has everything.`),
  ];
}

export function asHeatMap(tensor) {
  const [rows, columns] = extents(tensor);
  const [height, width] = [Math.min(rows, MAX_PIXELS), Math.min(columns, MAX_PIXELS)];
  const most = largest(tensor);
  const place = (y, x) => [Math.floor(y * rows + 1e-9), Math.floor(x * columns + 1e-9)];
  const image = new ImageData(width, height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    const [y, x] = place(Math.floor(pixel / width) / height, (pixel % width) / width);
    const [r, g, b, alpha] = colour(real(tensor.at(y * columns + x)), most);
    image.data.set([r, g, b, 255 * alpha], 4 * pixel);
  }
  const reading = h("output", height < rows || width < columns ? `Sampled at ${height} × ${width}` : "");
  const onpointermove = ({ offsetX, offsetY }) => {
    const [y, x] = place(offsetY / canvas.clientHeight, offsetX / canvas.clientWidth);
    if (y < 0 || x < 0 || y >= rows || x >= columns) return;
    const index = [rowName(y, tensor.shape), x].filter((part) => part !== "").join(", ");
    reading.value = `[${index}] = ${number(tensor.at(y * columns + x))}`;
  };
  const label = `Heat map of ${tensor.name}; the largest magnitude is ${number(most, 4)}`;
  const canvas = h("canvas", { width, height, class: "heat", role: "img", "aria-label": label, onpointermove });
  canvas.getContext("2d").putImageData(image, 0, 0);
  const ramp = { background: `linear-gradient(90deg, rgb(${NEGATIVE}), transparent, rgb(${POSITIVE}))` };
  return [canvas, h("div", { class: "scale" }, number(-most, 3), h("i", { style: ramp }), number(most, 3), reading)];
}
