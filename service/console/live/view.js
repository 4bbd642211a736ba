// Live: what the server is doing.

import { h } from "../lib/dom.js";
import { card, page, table } from "../lib/widgets.js";

export function liveView(server) {
  const rows = server.engines.map(({ name, device, kernels }) => [h("b", name), device, kernels.join(", ")]);
  const engines = card("Engines", null, table("Engines", ["Engine", "Device", "Kernels"], rows));
  return { element: page("Watch the server", "The engines that are open.", engines) };
}
