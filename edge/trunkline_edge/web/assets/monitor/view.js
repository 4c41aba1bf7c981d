// The monitor view: three answers at a glance, live plots by model, the workers and recent requests.

import { Polled } from "../api.js";
import { byId, h, patch } from "../dom.js";
import { duration, percent, rate } from "../format.js";
import { emptyState, problemNotices } from "../widgets.js";
import { answerTiles } from "./answers.js";
import { whose } from "./figures.js";
import { plot } from "./plot.js";
import { cacheHits, draftAcceptance, firstTokenSeconds, tokensPerSecond } from "./series.js";
import { requestTable, workerRows, workerTable } from "./tables.js";

const KEPT_SECONDS = 3600;
const MEASURES = [
  { title: "Tokens per second", points: tokensPerSecond, format: rate },
  { title: "Time to first token", points: firstTokenSeconds, format: duration },
  { title: "Cache hits", points: cacheHits, format: percent, top: 1 },
  { title: "Draft acceptance", points: draftAcceptance, format: percent, top: 1 },
];
const FILTERS = {
  all: () => true,
  failed: ({ error, warnings }) => error || warnings.length,
  missed: (request) => request.cache_miss,
};

export class MonitorView {
  #element = byId("monitor");
  // Polling goes on while another view is shown, so that draft acceptance has a history when it is opened.
  #figures = new Polled("monitor", () => (this.#element.hidden ? 5000 : 1000));
  #samples = [];
  // Models are in the order first seen, so that each keeps its colour.
  #models = new Set();

  constructor() {
    this.#figures.addEventListener("change", () => this.#take());
    byId("span").onchange = byId("request-filter").onchange = () => this.#draw();
    addEventListener("resize", () => this.#draw());
  }

  refresh() {
    this.#draw();
    return this.#figures.refresh();
  }

  #take() {
    if (!this.#figures.problem) {
      const { value } = this.#figures;
      const { now, workers, requests } = value;
      this.#samples = [
        ...this.#samples.filter((sample) => sample.now > now - KEPT_SECONDS),
        { now, workers },
      ];
      for (const { model } of [...workerRows(value), ...requests.filter(({ worker }) => worker)]) {
        this.#models.add(model);
      }
    }
    this.#draw();
  }

  #draw() {
    if (this.#element.hidden) return;
    const { value } = this.#figures;
    patch(byId("monitor-problem"), problemNotices(this.#figures));
    if (!value) return;
    patch(byId("monitor-lead"), whose(value, "recent requests"));
    patch(byId("answers"), value.requests.length > 0 && answerTiles(value));
    const rows = workerRows(value);
    patch(byId("workers"), rows.length > 0 && workerTable(rows, [...this.#models]));
    this.#drawPlots(value);
    const shown = value.requests.filter(FILTERS[byId("request-filter").value]);
    const advice = h("p", null, "Requests appear here whichever client sends them.");
    const none = value.requests.length
      ? emptyState("check", "None")
      : emptyState("chart", "No requests yet", advice);
    patch(byId("requests"), shown.length ? requestTable(shown, value.now) : none);
  }

  #drawPlots({ now, requests }) {
    const span = { from: now - Number(byId("span").value), to: now };
    const data = { ...span, samples: this.#samples, requests };
    const width = Number.parseFloat(getComputedStyle(byId("plots")).gridTemplateColumns);
    const linesOf = (measure) =>
      [...this.#models].map((name) => ({ name, points: measure.points(data, name) }));
    patch(
      byId("plots"),
      MEASURES.map((measure) => plot(measure, linesOf(measure), span, width)),
    );
  }
}
