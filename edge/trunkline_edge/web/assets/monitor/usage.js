// The usage view: requests, tokens and cost by model, key and day, and what is left of each budget.

import { Polled } from "../api.js";
import { byId, h, patch } from "../dom.js";
import { count, counted } from "../format.js";
import { configAdvice, emptyState, problemNotices } from "../widgets.js";
import { dollars, figureTable, share, tile, whose } from "./figures.js";
import { dayBars } from "./plot.js";

const MAX_DAYS = 90;
const COUNTS = [
  "requests",
  "failed",
  "estimated",
  "input_tokens",
  "cached_tokens",
  "cache_write_tokens",
  "output_tokens",
];

function compact(number) {
  return number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
}

/** The cost is null if no row has one. */
function total(rows) {
  const sum = (name) => rows.reduce((so, row) => so + row[name], 0);
  const cost = rows.some((row) => row.cost !== null) ? sum("cost") : null;
  return { ...Object.fromEntries(COUNTS.map((name) => [name, sum(name)])), cost };
}

function totalsBy(field, rows) {
  return [...Map.groupBy(rows, (row) => row[field])].map(([name, own]) => ({ name, ...total(own) }));
}

/** The last days up to today, oldest first. */
function lastDays(today, numDays) {
  const day = (back) => new Date(Date.parse(today) - back * 86_400_000).toISOString().slice(0, 10);
  return Array.from({ length: numDays }, (_, index) => day(numDays - 1 - index));
}

function totalTiles(rows) {
  const all = total(rows);
  const note = (text) => text && h("p", { class: "muted" }, text);
  const unpriced = totalsBy("model", rows).filter((row) => row.cost === null && row.input_tokens > 0);
  return [
    tile("Requests", "", count(all.requests), note(`${count(all.failed)} failed`)),
    tile(
      "Input tokens",
      "",
      compact(all.input_tokens),
      note(`${share(all.cached_tokens, all.input_tokens)} cached`),
    ),
    tile(
      "Output tokens",
      "",
      compact(all.output_tokens),
      note(all.estimated > 0 && `${counted(all.estimated, "answer")} estimated`),
    ),
    tile(
      "Cost",
      "",
      dollars(all.cost),
      note(unpriced.length > 0 && `${counted(unpriced.length, "model")} without a price`),
    ),
  ];
}

function budgetTable(budgets) {
  const meter = ({ key, spent, dollars: max }) =>
    h("meter", { value: spent, max, high: 0.8 * max, optimum: 0, "aria-label": `The budget of ${key}` });
  const columns = [
    { heading: "Key", kind: "text", cell: (row) => row.key },
    { heading: "Budget", cell: (row) => `${dollars(row.dollars)} a ${row.per}` },
    { heading: "Spent", cell: (row) => dollars(row.spent) },
    { heading: "Left", cell: (row) => dollars(Math.max(row.dollars - row.spent, 0)) },
    { heading: "Used", cell: meter },
  ];
  return [h("h2", null, "Budgets"), figureTable("Budgets", columns, budgets)];
}

function usageTable(heading, totals) {
  const columns = [
    { heading, kind: "text", cell: (row) => row.name },
    { heading: "Requests", cell: (row) => count(row.requests) },
    { heading: "Failed", cell: (row) => count(row.failed) },
    { heading: "Input", cell: (row) => count(row.input_tokens) },
    { heading: "Cached", cell: (row) => share(row.cached_tokens, row.input_tokens) },
    totals.some((row) => row.cache_write_tokens) && {
      heading: "Cache writes",
      cell: (row) => count(row.cache_write_tokens),
    },
    { heading: "Output", cell: (row) => count(row.output_tokens) },
    { heading: "Cost", cell: (row) => dollars(row.cost) },
  ];
  const title = `By ${heading.toLowerCase()}`;
  return [h("h2", null, title), figureTable(title, columns, totals)];
}

function largestFirst(one, other) {
  return other.cost - one.cost || other.input_tokens - one.input_tokens;
}

function report(rows, days, isOwner, width) {
  const byDay = totalsBy("day", rows);
  const hasCost = total(rows).cost > 0;
  const valueOf = (row) => (!row ? 0 : hasCost ? (row.cost ?? 0) : row.input_tokens + row.output_tokens);
  const bars = days.map((day) => [day, valueOf(byDay.find(({ name }) => name === day))]);
  return [
    h("div", { class: "tiles totals" }, totalTiles(rows)),
    days.length > 1 &&
      dayBars(hasCost ? "Cost a day" : "Tokens a day", hasCost ? dollars : compact, bars, width),
    usageTable("Model", totalsBy("model", rows).sort(largestFirst)),
    isOwner && usageTable("Key", totalsBy("key", rows).sort(largestFirst)),
    usageTable("Day", byDay.reverse()),
    isOwner &&
      !hasCost &&
      h("div", { class: "lead" }, configAdvice("To see costs, add a `[prices.MODEL]` table")),
  ];
}

export class UsageView {
  #element = byId("usage");
  #usage = new Polled(`usage?days=${MAX_DAYS}`, () => (this.#element.hidden ? 3_600_000 : 5000));

  constructor() {
    this.#usage.addEventListener("change", () => this.#draw());
    byId("usage-days").onchange = () => this.#draw();
    addEventListener("resize", () => this.#draw());
  }

  refresh() {
    return this.#usage.refresh();
  }

  #draw() {
    const { value } = this.#usage;
    const content = byId("usage-content");
    if (!value) return patch(content, problemNotices(this.#usage));
    patch(byId("usage-lead"), whose(value, "requests"), " Days are in UTC.");
    const days = lastDays(value.today, Number(byId("usage-days").value));
    const rows = value.rows.filter(({ day }) => day >= days[0]);
    patch(
      content,
      problemNotices(this.#usage),
      rows.length
        ? report(rows, days, value.is_owner, content.parentElement.clientWidth)
        : emptyState("bars", "No usage in this time"),
      value.budgets.length > 0 && budgetTable(value.budgets),
    );
  }
}
