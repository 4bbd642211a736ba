// A matrix with a row on each line, as spreadsheets and CSV files have it.

import { counted, quoted } from "../lib/format.js";
import { isNumber, readCells } from "./numbers.js";

const SPACES = / +/;
const TWO_COLUMNS = "Read as two columns. If the commas are decimal marks, end each line with “;”.";

export function readGrid(text) {
  const lines = rowsOf(text).filter((line) => line.trim() && !line.startsWith("#"));
  if (!lines.length) throw new Error("There are no numbers here.");
  const separator = separatorOf(lines);
  const rows = withoutFinalSeparators(lines.map((line) => split(line, separator)), separator);
  const read = readCells(rows);
  const odd = rows.findIndex((row) => row.length !== rows[0].length);
  if (odd > 0) {
    const hint = separator === "," ? " If commas belong to the numbers, end each line with “;”." : "";
    const sizes = `${counted(rows[odd].length, "cell")}, but row 1 has ${rows[0].length}`;
    throw new Error(`Row ${odd + 1} has ${sizes}.${hint}`);
  }
  const mayBeDecimals = lines.every((line) => /^-?\d+,\d+$/.test(line.trim()));
  return mayBeDecimals ? { ...read, note: TWO_COLUMNS } : read;
}

/** Lines; or, as in MATLAB, what semicolons divide, if each such part holds several numbers. */
function rowsOf(text) {
  const parts = text.split(/[;\n]/).map((part) => part.trim()).filter(Boolean);
  const areRows = text.includes(";") && parts.every((part) => /[\d.][\s,]+[-+.\d]/.test(part));
  if (areRows && !parts.some(isNumber)) return parts;
  if (areRows && parts.length > 1 && !text.trim().includes("\n") && !text.trim().endsWith(";")) {
    throw new Error(
      `${quoted(parts.find(isNumber))} could be one number or a row. For rows, put brackets ` +
        "around the whole; for one row of numbers, end the line with “;”.",
    );
  }
  return text.split("\n");
}

function separatorOf(lines) {
  const trimmed = lines.map((line) => line.trim());
  const text = trimmed.join("\n").replace(/"[^"\n]*"/g, "0");
  if (text.includes(";")) return ";";
  if (/[^,]\t/.test(text)) return "\t";
  const spaced = /\d+[\u00a0\u2009\u202f]\d{3}\b/.exec(text);
  if (spaced && !text.includes(" ")) throw oneOrTwo(spaced[0], "a tab");
  if (!text.includes(",")) return SPACES;
  const tight = /\d+,\d+/.exec(text);
  if (tight && /[\d.] +[-+.\d]/.test(text) && !/,\s/.test(text)) return SPACES;
  if (tight && /, +\S/.test(text) && text.split(/, +|\n/).every(isNumber)) {
    throw oneOrTwo(tight[0], "a comma and a space");
  }
  const zeroLed = /\d+,0\d+/.exec(text);
  const isGrouped = (line) => !line.includes(",") || /^-?[1-9]\d{0,2},\d{3}(\.\d+)?$/.test(line);
  if (zeroLed || trimmed.every(isGrouped)) throw oneOrTwo((zeroLed ?? tight)[0], "a comma and a space");
  return ",";
}

function oneOrTwo(sample, separator) {
  return new Error(
    `${quoted(sample)} could be one number or two. Put ${separator} between all cells if it is ` +
      "two; if it is one, put “;” after each number.",
  );
}

function split(line, separator) {
  const cells =
    separator === SPACES
      ? line.trim().split(/ +|[\u00a0\u2009\u202f]+(?!\d{3}\b)/).filter(Boolean)
      : splitOutsideQuotes(line, separator);
  return cells.map((cell) => cell.trim().replace(/^"(.*)"$/, "$1").trim());
}

function splitOutsideQuotes(line, separator) {
  const cells = [];
  let isOpen = false;
  for (const piece of line.split(separator)) {
    cells.push(isOpen ? cells.pop() + separator + piece : piece);
    isOpen = isOpen !== (piece.split('"').length % 2 === 0);
  }
  return cells;
}

/** Every line may end in its separator; in typed text, so may all but the last. */
function withoutFinalSeparators(rows, separator) {
  const isOpen = (row) => row.length > 1 && !row.at(-1);
  const deciding = separator === "\t" || rows.length === 1 ? rows : rows.slice(0, -1);
  if (!deciding.every(isOpen)) return rows;
  return rows.map((row) => (isOpen(row) ? row.slice(0, -1) : row));
}
