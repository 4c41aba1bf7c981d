// The monitor's tables of workers and of recent requests.

import { h } from "../dom.js";
import { clock, count, duration, rate } from "../format.js";
import { NONE, dollars, figureTable, outcomeBadge, share } from "./figures.js";
import { notes } from "./notes.js";
import { seriesClass } from "./plot.js";
import { speedOf, splitLabel } from "./series.js";

function orNone(value, format) {
  return value === null || value === undefined ? NONE : format(value);
}

/** The totals of each worker that runs now, and of each upstream's model that has been asked. */
export function workerRows({ workers, upstreams }) {
  return [
    ...Object.entries(workers).map(([label, totals]) => ({ ...splitLabel(label), ...totals })),
    ...upstreams.map((totals) => ({ place: totals.upstream, ...totals })),
  ];
}

/** `models` are in the order of their colours. */
export function workerTable(rows, models) {
  const swatch = (model) => h("span", { class: `swatch ${seriesClass(models.indexOf(model))}` });
  const columns = [
    { heading: "Model", kind: "text", cell: ({ model }) => [swatch(model), model] },
    { heading: "Worker", kind: "text", cell: (row) => row.place },
    { heading: "Running", cell: (row) => count(row.running) },
    { heading: "Waiting", cell: (row) => orNone(row.waiting, count) },
    { heading: "Input", cell: (row) => count(row.input_tokens) },
    { heading: "Cached", cell: (row) => share(row.cached_tokens, row.input_tokens) },
    { heading: "Output", cell: (row) => count(row.output_tokens) },
    { heading: "Drafts accepted", cell: (row) => share(row.accepted_tokens, row.drafted_tokens) },
  ];
  return figureTable("Workers", columns, rows);
}

function tokens(request, name) {
  return request.input_tokens ? `${request.is_estimate ? "≈" : ""}${count(request[name])}` : NONE;
}

function modelCell({ model, route }) {
  const via = route && h("span", { class: "muted" }, ` via ${route}`);
  return model || route ? h("span", { class: "model-name" }, model, via) : NONE;
}

export function requestTable(requests, now) {
  const columns = [
    { heading: "Time", kind: "text", cell: (row) => h("time", { title: row.id }, clock(row.started * 1000)) },
    { heading: "Outcome", kind: "text", cell: outcomeBadge },
    { heading: "Model", kind: "text", cell: modelCell },
    {
      heading: "Worker",
      kind: "text",
      cell: (row) => orNone(row.worker, (label) => splitLabel(label).place),
    },
    requests.some(({ key }) => key !== requests[0].key) && {
      heading: "Key",
      kind: "text",
      cell: (row) => row.key || NONE,
    },
    { heading: "Input", cell: (row) => tokens(row, "input_tokens") },
    {
      heading: "Cached",
      cell: (row) => (row.is_estimate ? NONE : share(row.cached_tokens, row.input_tokens)),
    },
    { heading: "Output", cell: (row) => tokens(row, "output_tokens") },
    { heading: "Tokens/s", cell: (row) => orNone(speedOf(row), rate) },
    { heading: "First token", cell: (row) => orNone(row.first_token_seconds, duration) },
    { heading: "Total", cell: (row) => duration(row.seconds ?? Math.max(0, now - row.started)) },
    requests.some(({ cost }) => cost !== null) && { heading: "Cost", cell: (row) => dollars(row.cost) },
  ];
  return figureTable("Recent requests", columns, requests, notes);
}
