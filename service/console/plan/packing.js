// Where packing puts each element. A line is a column of B or a row of A; docs/opencl.md has the formula.

/** How each kernel packs its operands. The CPU's panels are single tiles whose runs lie along K. */
export function packingsOf({ name, lhs_info: lhs = {}, rhs_info: rhs = {} }) {
  const [a, b] = [{ lines: lhs.m0, depth: lhs.k0 }, { lines: rhs.n0, depth: rhs.k0 }];
  const panels = { tiles: 1, interleave: false, alongK: true };
  const reshapedB = { ...b, tiles: rhs.h0, interleave: rhs.interleave, alongK: rhs.transpose };
  const packings = {
    hybrid: { B: { ...b, ...panels } },
    interleaved: { A: { ...a, ...panels }, B: { ...b, ...panels } },
    reshaped_only_rhs: { B: reshapedB },
    reshaped: { A: { ...a, tiles: lhs.v0, interleave: lhs.interleave, alongK: !lhs.transpose }, B: reshapedB },
  };
  return packings[name] ?? {};
}

/** The packed `[row, column]` of the element at depth `k` of `line`. */
export function packedPlace({ lines, depth, tiles, interleave, alongK }, k, line) {
  const block = Math.floor(line / lines);
  const tile = block % tiles;
  const [i, j, run] = alongK ? [line % lines, k % depth, depth] : [k % depth, line % lines, lines];
  const within = interleave ? (i * tiles + tile) * run + j : tile * lines * depth + i * run + j;
  return [Math.floor(block / tiles), Math.floor(k / depth) * depth * lines * tiles + within];
}
