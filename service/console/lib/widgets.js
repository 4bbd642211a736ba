// Parts that several views share.

import { fill, h, uniqueId } from "./dom.js";

export function page(title, lead, ...content) {
  return h("div", { class: "page" }, h("header", h("h1", title), h("p", lead)), content);
}

export function card(title, tools, ...content) {
  const heading = h("header", h("h2", title), h("div", { class: "tools" }, tools));
  return h("section", { class: "card", "aria-label": title }, heading, content);
}

export const empty = (text) => h("p", { class: "empty" }, text);
export const chip = (text, tone = "") => h("span", { class: `chip ${tone}` }, text);

/** Radio buttons that look like one switch. */
export function segmented(label, choices, onchange) {
  const name = uniqueId();
  const inputs = choices.map((value, i) => h("input", { type: "radio", name, value, checked: !i }));
  const options = inputs.map((input) => h("label", input, h("span", input.value)));
  const attributes = { class: "segmented", role: "radiogroup", "aria-label": label, onchange };
  return {
    element: h("div", attributes, options),
    get value() {
      return inputs.find((input) => input.checked).value;
    },
    set value(chosen) {
      inputs.find((input) => input.value === chosen).checked = true;
    },
  };
}

/** `parts` are `[name, size, text]`. The bar takes `share` of the width. */
export function stackedBar(parts, share = 1) {
  const total = parts.reduce((sum, [, size]) => sum + size, 0);
  const pieces = parts.map(([name, size, text], i) => {
    const style = { "flex-grow": size / total, background: `var(--series-${i})` };
    return size > 0 && h("span", { style, title: `${name}: ${text}` });
  });
  const label = parts.map(([name, , text]) => `${name} ${text}`).join(", ");
  const style = { width: `${100 * share}%` };
  return h("div", { class: "bar", role: "img", "aria-label": label, style }, pieces);
}

export function legend(parts) {
  const items = parts.map(([name, , text], i) =>
    h("li", h("i", { style: { background: `var(--series-${i})` } }), name, text && h("b", text)),
  );
  return h("ul", { class: "legend" }, items);
}

/** What scrolls must be reachable by keyboard. */
export function scroller(label, content) {
  return h("div", { class: "scroller", tabindex: 0, role: "group", "aria-label": label }, content);
}

export function table(label, headings, rows) {
  const head = h("tr", headings.map((text) => h("th", { scope: "col" }, text)));
  const body = rows.map((cells) => h("tr", cells.map((cell) => h("td", cell))));
  return scroller(label, h("table", { class: "listing" }, h("thead", head), h("tbody", body)));
}

/** A button that opens the file chooser. Files that are dropped on `target` count too. */
export function filePicker(text, target, attributes, onFiles) {
  const onchange = () => {
    onFiles([...input.files]);
    input.value = "";
  };
  const input = h("input", { type: "file", hidden: true, onchange, ...attributes });
  target.ondragover = (event) => {
    target.classList.toggle("dropping", event.dataTransfer.types.includes("Files"));
  };
  target.ondragleave = () => target.classList.remove("dropping");
  target.ondrop = ({ dataTransfer: { files } }) => {
    target.classList.remove("dropping");
    if (files.length) onFiles([...files]);
  };
  return [h("button", { type: "button", class: "small", onclick: () => input.click() }, text), input];
}

/** Options are values, or `[value, text]`. The choice survives if it is still among them. */
export function setOptions(select, options) {
  const chosen = select.value;
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return fill(select, pairs.map(([value, text]) => h("option", { value, selected: value === chosen }, text)));
}
