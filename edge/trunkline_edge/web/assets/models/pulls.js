// The card of a download: its progress, its failure, or how to serve what it brought.

import { h } from "../dom.js";
import { size } from "../format.js";
import { codeBlock } from "../markdown/views.js";
import { badge, configAdvice, notice } from "../widgets.js";

const STATES = { running: ["busy", "pulling"], done: ["good", "pulled"], failed: ["bad", "failed"] };

export function pullCard(pull, isServed, forget) {
  const { source, state, message } = pull;
  const onclick = () => forget(source);
  const button = h("button", { class: "button", onclick }, state === "running" ? "Cancel" : "Dismiss");
  return h(
    "section",
    { class: "card model", key: source, "aria-label": `Pull of ${source}` },
    h("header", null, h("h2", null, source), badge(...STATES[state]), h("div", null, button)),
    state === "running" && progress(pull),
    state === "failed" && notice("bad", message),
    state === "done" && !isServed && howToServe(source),
  );
}

/** Before and after the download there are steps of unknown length, such as quantizing. */
function progress({ message, received_bytes: received, total_bytes: total }) {
  const isDownloading = received < total;
  const text = isDownloading ? `${size(received)} of ${size(total)}` : message ? "Preparing…" : "Checking…";
  const bar = h("progress", { "aria-label": "Download", value: isDownloading && received / total });
  return [bar, h("p", { class: "muted" }, text)];
}

function howToServe(source) {
  const quoted = JSON.stringify(source);
  const table = `[models.${quoted}]\nsource = ${quoted}`;
  return [configAdvice("To serve it, add this"), codeBlock(table, "toml")];
}
