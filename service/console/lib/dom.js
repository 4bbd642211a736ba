// Builds elements. Strings become text nodes and nothing is parsed, so users' text stays text.

const SVG = "http://www.w3.org/2000/svg";

/** `h(tag, attributes?, ...children)`. Children may be nested in lists; null and false are left out. */
export const h = (tag, ...rest) => build(document.createElement(tag), rest);
export const svg = (tag, ...rest) => build(document.createElementNS(SVG, tag), rest);

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return element;
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

function build(element, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((x) => element.style.setProperty(...x));
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

let count = 0;
export const uniqueId = () => `id-${++count}`;

/** Calls `task` once input has paused. Its argument says whether a later call has overtaken it. */
export function whenSettled(task, milliseconds = 150) {
  let timer;
  return () => {
    clearTimeout(timer);
    const own = (timer = setTimeout(() => task(() => timer !== own), milliseconds));
  };
}
