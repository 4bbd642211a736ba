// The form of the Plan view: shapes, `gemm_info`, and a forced kernel with its tiles.

import { refusal } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { checkbox, engineOptions, integer, messages, moreFields, readFields, select, text } from "../lib/form.js";
import { quoted } from "../lib/format.js";
import { setOptions } from "../lib/widgets.js";

const FLOATS = ["float32", "float16", "bfloat16", "float64", "complex64"];
const ACTIVATION = "gemm_info.activation";
const CONVOLUTION = { stride: "1, 1", padding: "0, 0, 0, 0", dilation: "1, 1" };
const OTHER_OPERATIONS = ["elementwise", "add", "rowwise", "gather", "grouped", "scan", "screened", "attention"]; // Their kernels.
const SWITCH = [["", "auto"], ["true", "yes"], ["false", "no"]];

export function configForm(server, changed) {
  const tiles = h(
    "fieldset",
    { class: "stack" },
    side("Tiles of A", "kernel.lhs_info", ["m0", "k0", "v0"], ["interleave", "transpose"]),
    side("Tiles of B", "kernel.rhs_info", ["n0", "k0", "h0"], ["interleave", "transpose", "export_to_cl_image"]),
  );
  const convolution = h(
    "fieldset",
    h("legend", "A is batch × H × W × C, and B is kh × kw × C × N"),
    h("div", { class: "fields three" }, Object.entries(CONVOLUTION).map(([name, usual]) => text(name, name, "", usual))),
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
      select("Activation", `${ACTIVATION}.function`, [["", "none"], ...server.activations]),
      ["a", "b"].map((name) => text(`Activation’s ${name}`, `${ACTIVATION}.${name}`, "", "default")),
      checkbox("Transpose A", "gemm_info.transpose_a"),
      checkbox("Transpose B", "gemm_info.transpose_b"),
      checkbox("Fast math", "gemm_info.fast_math"),
      checkbox("Input as 3D", "gemm_info.reinterpret_input_as_3d"),
      integer("Depth of a 3D output", "gemm_info.depth_output_gemm3d", "0"),
      integer("Top k", "top_k", "all"),
      select("Engine", "engine", engineOptions(server)),
      select("Kernel", "kernel.name", []),
    ),
    checkbox("Convolution", "convolution"),
    convolution,
    tiles,
    moreFields('{"bias": {"dtype": "float32", "shape": [512]}}'),
    messages(""),
  );
  const controls = form.elements;
  const isFloat = () => FLOATS.includes(controls.dtype.value);

  function fitControls() {
    const engines = server.engines.filter(({ name }) => [name, ""].includes(controls.engine.value));
    const kernels = new Set(engines.flatMap((engine) => engine.kernels));
    for (const name of OTHER_OPERATIONS) kernels.delete(name);
    setOptions(controls["kernel.name"], [["", "auto"], ...kernels]);
    tiles.hidden = tiles.disabled = !controls["kernel.name"].value;
    convolution.hidden = !controls.convolution.checked;
    const activation = controls[`${ACTIVATION}.function`];
    activation.disabled = controls["gemm_info.fast_math"].disabled = !isFloat();
    for (const parameter of ["a", "b"].map((name) => controls[`${ACTIVATION}.${name}`])) {
      parameter.closest(".control").hidden = parameter.disabled = activation.disabled || !activation.value;
    }
  }

  function oninput() {
    fitControls();
    changed();
  }

  function read() {
    const describe = (name) => ({ dtype: controls.dtype.value, shape: readShape(name, controls[name].value) });
    const names = [...controls].map(({ name }) => name).filter((name) => /\.|^engine$|^top_k$/.test(name));
    const steps = (name) => [name, readShape(name, controls[name].value.trim() || CONVOLUTION[name])];
    const info = controls.convolution.checked && { gemm_info: { convolution: Object.fromEntries(Object.keys(CONVOLUTION).map(steps)) } };
    const request = readFields(form, names, { a: describe("a"), b: describe("b"), ...info });
    return { op: isFloat() ? "gemm" : "gemmlowp", request };
  }

  fitControls();
  const named = [...controls].filter(({ name }) => name);
  const stateOf = (control) => (control.type === "checkbox" ? (control.checked ? "on" : "") : control.value);
  const usual = new Map(named.map((control) => [control, stateOf(control)]));

  /** What differs from a fresh form. */
  const query = () => new URLSearchParams(named.filter((x) => stateOf(x) !== usual.get(x)).map((x) => [x.name, stateOf(x)]));

  function load(parameters) {
    for (const control of named) {
      const value = parameters.get(control.name) ?? usual.get(control);
      if (control.type === "checkbox") control.checked = value === "on";
      else control.value = value;
      fitControls(); // The kernels on offer follow the engine.
    }
    controls.more.closest("details").open = Boolean(controls.more.value);
  }

  return { form, read, query, load };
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
  // Beside another separator, the comma of 1,100 groups thousands.
  const grouped = /\d(?:\s*[x×*;]|,?\s)\s*\d/i.test(written) && /\d+(?:,\d{3})+\b/.exec(written)?.[0];
  const odd = grouped || extents.find((extent) => !/^(0|[1-9]\d*)$/.test(extent));
  if (extents.length && !odd) return extents.map(Number);
  const seen = odd ? `${quoted(odd)} is not the length of an axis. ` : "";
  throw refusal(name, `${seen}Write whole numbers with no thousands separator, such as 4096 × 384.`);
}
