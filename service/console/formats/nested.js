// A tensor in brackets: JSON, Python's lists, what NumPy and PyTorch print, and MATLAB's rows.

import { counted, quoted } from "../lib/format.js";
import { notANumber, withPoint } from "./numbers.js";

const MAX_AXES = 8;
const CALL = /\b(?:\w+\.)*(?:array|asarray|matrix|tensor)\(/gi;
const KEYWORD = /,\s*\w+\s*=\s*(?:\([^)]*\)|<[^>]*>|[^,)]+)/g;
const SCALAR = /\b(?:np\.|numpy\.)?(?:float|u?int)\d*\(["']?([^()"']*)["']?\)/g;

export function readNested(source) {
  const dtype = /dtype\s*=\s*["']?(?:\w+\.)?(b?float\d+|u?int\d+)/.exec(source)?.[1];
  let text = source.replace(KEYWORD, "").replace(SCALAR, "$1").replace(CALL, "(").replace(/;\s*$/, "");
  // Beside square brackets, round ones are those of calls, unless they hold a tuple's numbers.
  if (text.includes("[") && !/\(\s*[^\s[(]/.test(text)) text = text.replace(/[()]/g, " ");
  text = text.replace(/[({]/g, "[").replace(/[)}]/g, "]").trim();
  if (/^\[[^[\]]*;[^[\]]*\]$/.test(text)) text = `[${text.replace(/;\s*\]/, "]").replaceAll(";", "],[")}]`;
  const lists = parse(text);
  const data = lists.length === 1 ? lists[0] : lists; // Rows may stand one after the other.
  checkEven(data);
  return { data, dtype };
}

function parse(text) {
  const open = [[]];
  for (const [piece] of text.matchAll(/[[\]]|[^[\]]+/g)) {
    if (piece === "[") {
      if (open.length > MAX_AXES) throw new Error(`A tensor has at most ${MAX_AXES} axes.`);
      open.push([]);
    } else if (piece === "]") {
      if (open.length === 1) throw new Error("A bracket is closed that was never opened.");
      const list = open.pop();
      open.at(-1).push(list);
    } else {
      for (const value of readRun(piece)) open.at(-1).push(value);
    }
  }
  if (open.length > 1) throw new Error("A bracket is never closed. Is the end missing?");
  return open[0];
}

function readRun(run) {
  if (/,\s*,/.test(run)) throw notANumber("", "A place between two commas");
  const cells = run.split(/[\s,]+/).filter(Boolean);
  const values = cells.map((cell) => {
    const value = withPoint(cell.replace(/^"(.*)"$/, "$1"));
    if (value === null) throw notANumber(cell, "One element");
    return value;
  });
  const doubtful = /\d+,0\d+/.exec(run) ?? (/[\d.] +[-+.\d]/.test(run) && /\d+,\d+/.exec(run));
  if (doubtful) {
    throw new Error(
      `${quoted(doubtful[0])} could be one number or two. Inside brackets, write decimals with ` +
        "a point, and thousands with no separator.",
    );
  }
  return values;
}

function checkEven(data) {
  const size = (x) => (Array.isArray(x) ? `a list of ${counted(x.length, "element")}` : "a number");
  for (let level = data; level.some(Array.isArray); level = level.flat()) {
    const odd = level.findIndex((each) => each.length !== level[0].length);
    if (odd > 0) throw new Error(`Row ${odd + 1} is ${size(level[odd])}, but row 1 is ${size(level[0])}.`);
  }
}
