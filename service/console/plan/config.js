// The form of the Plan view: shapes, `gemm_info`, and a forced kernel with its tiles.

import { refusal } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { checkbox, engineOptions, integer, messages, moreFields, readFields, select, text } from "../lib/form.js";
import { quoted } from "../lib/format.js";
import { setOptions } from "../lib/widgets.js";

const FLOATS = ["float32", "float16", "bfloat16", "float64", "complex64"];
const SWITCH = [["", "auto"], ["true", "yes"], ["false", "no"]];

export function configForm(server, changed) {
  const tiles = h(
    "fieldset",
    { class: "stack" },
    side("Tiles of A", "kernel.lhs_info", ["m0", "k0", "v0"], ["interleave", "transpose"]),
    side("Tiles of B", "kernel.rhs_info", ["n0", "k0", "h0"], ["interleave", "transpose", "export_to_cl_image"]),
  );
  const form = h(
    "form",
    { class: "stack", oninput, onsubmit: (event) => event.preventDefault() },
    h(
      "div",
      { class: "fields two" },
      text("Shape of A", "a", "256 × 384"),
      text("Shape of B", "b", "384 × 512"),
      select("Dtype", "dtype", [...FLOATS, "uint8", "int8"]),
      select("Activation", "gemm_info.activation", [["", "none"], ...server.activations]),
      checkbox("Transpose A", "gemm_info.transpose_a"),
      checkbox("Transpose B", "gemm_info.transpose_b"),
      checkbox("Fast math", "gemm_info.fast_math"),
      checkbox("Input as 3D", "gemm_info.reinterpret_input_as_3d"),
      integer("Depth of a 3D output", "gemm_info.depth_output_gemm3d", "0"),
      integer("Top k", "top_k", "all"),
      select("Engine", "engine", engineOptions(server)),
      select("Kernel", "kernel.name", []),
    ),
    tiles,
    moreFields('{"bias": {"dtype": "float32", "shape": [512]}}'),
    messages(""),
  );
  const controls = form.elements;
  const isFloat = () => FLOATS.includes(controls.dtype.value);

  function fitControls() {
    const engines = server.engines.filter(({ name }) => [name, ""].includes(controls.engine.value));
    const kernels = new Set(engines.flatMap((engine) => engine.kernels));
    kernels.delete("elementwise");
    setOptions(controls["kernel.name"], [["", "auto"], ...kernels]);
    tiles.hidden = tiles.disabled = !controls["kernel.name"].value;
    controls["gemm_info.activation"].disabled = controls["gemm_info.fast_math"].disabled = !isFloat();
  }

  function oninput() {
    fitControls();
    changed();
  }

  function read() {
    const describe = (name) => ({ dtype: controls.dtype.value, shape: readShape(name, controls[name].value) });
    const names = [...controls].map(({ name }) => name).filter((name) => /\.|^engine$|^top_k$/.test(name));
    const request = { a: describe("a"), b: describe("b"), ...readFields(form, names) };
    return { op: isFloat() ? "gemm" : "gemmlowp", request };
  }

  fitControls();
  return { form, read };
}

function side(title, path, sizes, switches) {
  const controls = [
    sizes.map((name) => integer(name, `${path}.${name}`)),
    switches.map((name) => select(name.replace("export_to_cl_", ""), `${path}.${name}`, SWITCH)),
  ];
  return h("fieldset", h("legend", title), h("div", { class: "fields three" }, controls), messages(path));
}

/** Takes 256 × 384, 256x384, (256, 384) and torch.Size([256, 384]). */
function readShape(name, written) {
  const extents = written.replace(/^\s*torch\.Size/, "").split(/[\s,;x×*()[\]]+/i).filter(Boolean);
  const odd = extents.find((extent) => !/^(0|[1-9]\d*)$/.test(extent));
  if (extents.length && !odd) return extents.map(Number);
  const seen = odd ? `${quoted(odd)} is not the length of an axis. ` : "";
  throw refusal(name, `${seen}Write whole numbers with no thousands separator, such as 4096 × 384.`);
}
