// Starting points for the Try view. `controls` are values by the control's name.

function table(rows, columns, value) {
  const row = (y) => Array.from({ length: columns }, (_, x) => value(y, x).toFixed(3).padStart(6));
  return Array.from({ length: rows }, (_, y) => row(y).join(" ")).join("\n");
}

export const EXAMPLES = {
  "Small product": {
    a: "1   2   0  -1\n3  -2   4   0\n0   5  -3   2",
    b: "[[ 2,  0,  1, -1,  4],\n [ 1,  3, -2,  0,  1],\n [ 0, -1,  2,  5, -3],\n [-4,  2,  0,  1,  2]]",
  },
  "Dense layer": {
    a: "0.5  -1.0   2.0\n1.5   0.25 -0.5",
    b: " 0.2   0.4  -0.1\n-0.3   0.8   0.5\n 0.7  -0.6   0.9\n 0.1   0.0  -0.4",
    controls: {
      dtype: "float32",
      "gemm_info.transpose_b": true,
      "gemm_info.activation": "gelu",
      more: '{"bias": [0.1, 0, -0.2, 0.3]}',
    },
  },
  "8-bit": {
    a: "130  120  200\n 90  255  128",
    b: "3  7\n5  2\n1  9",
    controls: {
      op: "gemmlowp",
      more: '{"a_zero_point": 128, "gemm_info": {"output_stage":\n  {"type": "fixed_point", "dtype": "int8", "real_multiplier": 0.125}}}',
    },
  },
  Waves: {
    a: table(40, 4, (y, k) => Math.sin(((k + 1) * (y + 1)) / 8 + k)),
    b: table(4, 96, (k, x) => Math.cos(((k + 1) * x) / 11 - k) / (1 + k / 2)),
  },
};
