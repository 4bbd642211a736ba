// Numbers as they are written: 1,234.5 here and 1.234,5 there.

import { quoted } from "../lib/format.js";

const NAMED = /^([+-]?)(?:np\.|math\.)?(?:(nan)|inf|infinity|∞)$/i;
const COMPLEX = /^\(?[\d.e+-]*[\d.][ij]\)?$/i;

function convention(decimal, group) {
  const whole = `\\d+|[1-9]\\d{0,2}(?:[${group}'’_\\s]\\d{3})+`;
  const pattern = new RegExp(`^([+-]?)(${whole})?(?:[${decimal}](\\d*))?(e[+-]?\\d+)?$`, "i");
  return (cell) => {
    const named = NAMED.exec(cell);
    if (named) return named[2] ? NaN : Number(`${named[1]}Infinity`);
    const [, sign, digits = "", fraction = "", exponent = ""] = pattern.exec(cell) ?? [];
    if (!digits && !fraction) return null;
    const value = Number(`${sign}0${digits.replace(/\D/g, "")}.${fraction}${exponent}`);
    if (!Number.isFinite(value)) throw new Error(`${quoted(cell)} is too large for any dtype.`);
    return value;
  };
}

/** Each gives the cell's value, or null if it is no number in that convention. */
export const withPoint = convention(".", ",");
export const withComma = convention(",", ".");
export const isNumber = (cell) => withPoint(cell) !== null || withComma(cell) !== null;

export function notANumber(cell, place) {
  if (!cell) return new Error(`${place} is empty. Write 0 if that is what it means.`);
  const advice = COMPLEX.test(cell) ? " Send complex numbers as a .npy file." : "";
  return new Error(`${place} is ${quoted(cell)}, which is not a real number.${advice}`);
}

/** Reads all cells in the one convention that fits them all. */
export function readCells(rows) {
  const cells = rows.flat();
  const all = (read) => rows.map((row) => row.map(read));
  const notPoint = cells.find((cell) => withPoint(cell) === null);
  const notComma = cells.find((cell) => withComma(cell) === null);
  const comma = cells.find((cell) => cell.includes(","));
  if (notPoint === undefined) {
    if (!comma) return { data: all(withPoint) };
    if (notComma) return { data: all(withPoint), note: "Commas are read as thousands separators." };
    throw new Error(
      `${quoted(comma)} could be ${withPoint(comma)} or ${withComma(comma)}, and no other cell ` +
        "shows whether commas mark thousands or decimals. Write it in one of those two ways.",
    );
  }
  if (notComma === undefined) {
    const note = comma ? "Commas are read as decimal marks." : "Points are read as thousands separators.";
    return { data: all(withComma), note };
  }
  const y = rows.findIndex((row) => !row.every(isNumber));
  if (y < 0) {
    throw new Error(
      `${quoted(notComma)} needs a decimal point but ${quoted(notPoint)} a decimal comma. ` +
        "Use one of them throughout.",
    );
  }
  if (y === 0 && rows.length > 1 && !rows[0].some(isNumber)) {
    throw new Error(`Row 1 holds headings, such as ${quoted(rows[0].at(-1))}. Leave them out.`);
  }
  const x = rows[y].findIndex((cell) => !isNumber(cell));
  throw notANumber(rows[y][x], `Row ${y + 1}, column ${x + 1}`);
}
