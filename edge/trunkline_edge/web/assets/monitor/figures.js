// The parts that the monitor's, the usage's and the capture's views share.

import { h } from "../dom.js";
import { percent } from "../format.js";
import { badge, table } from "../widgets.js";

export const NONE = "–";
const OUTCOMES = {
  running: ["plain", "running"],
  complete: ["good", "complete"],
  failed: ["bad", "failed"],
  refused: ["bad", "failed"],
  max_output_tokens: ["busy", "cut off"],
  content_filter: ["busy", "filtered"],
};

export function outcomeBadge({ outcome, warnings }) {
  if (outcome === "complete" && warnings?.length) return badge("busy", "warning");
  return badge(...(OUTCOMES[outcome] ?? ["plain", outcome]));
}

export function share(part, whole) {
  return whole > 0 ? percent(part / whole) : NONE;
}

export function dollars(amount) {
  if (amount === null) return NONE;
  const digits = amount > 0 && amount < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return amount.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

/** Says whose figures these are, and names the key in use. */
export function whose({ key, is_owner: isOwner }, things) {
  return isOwner
    ? `All keys' ${things}, as the owner sees them.`
    : [`The ${things} of the key `, h("b", null, key), "."];
}

/**
 * A table whose rows become labelled blocks where it is narrow. A column is `{heading, cell, kind}`, whose
 * kind is "number" by default, or "text". `notesOf` gives an item's lines that go below its row.
 */
export function figureTable(label, columns, items, notesOf = () => []) {
  const shown = columns.filter(Boolean).map((column) => ({ kind: "number", ...column }));
  const rows = items.map((item) => {
    const cells = shown.map(({ heading, cell, kind }) => {
      const content = cell(item);
      return h("td", { class: content === NONE ? `${kind} none` : kind, "data-heading": heading }, content);
    });
    const notes = notesOf(item);
    const below = notes.length > 0 && h("tr", { class: "notes" }, h("td", { colspan: shown.length }, notes));
    return [h("tr", null, cells), below];
  });
  const headings = shown.map(({ heading, kind }) => h("span", { class: kind }, heading));
  return h("div", { class: "figures" }, table(label, headings, rows));
}

/** A card with one large figure, and lines that explain it. */
export function tile(title, tone, figure, ...lines) {
  const head = [h("h2", null, title), h("p", { class: `figure ${tone}` }, figure)];
  return h("section", { class: "card tile", "aria-label": title }, head, lines);
}
