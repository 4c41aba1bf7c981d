// One plot over time, with a line for each worker.

import { h } from "../dom.js";
import { clock } from "../format.js";

const HEIGHT = 150;
const MARGIN = { left: 52, right: 8, top: 10, bottom: 22 };
const COLOURS = 6;

export function seriesClass(index) {
  return `series-${index % COLOURS}`;
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((factor) => unit * factor >= value);
}

/** `lines` holds each worker's `{name, points}`. A continuous measure is an area; any other is dots. */
export function plot(measure, lines, { from, to }, width) {
  const { title, format, isContinuous } = measure;
  const shown = lines.map(({ name, points }) => ({ name, points: points.filter(([time]) => time >= from) }));
  const values = shown.flatMap(({ points }) => points.map(([, value]) => value));
  const highest = values.reduce((one, other) => Math.max(one, other), 0);
  const top = measure.top ?? roundedUp(highest || 1);
  const x = (time) => MARGIN.left + ((time - from) / (to - from)) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => HEIGHT - MARGIN.bottom - (value / top) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  const grid = [0, top / 2, top].map((value) => [
    h("line", { x1: x(from), x2: x(to), y1: y(value), y2: y(value) }),
    h("text", { x: x(from) - 8, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
  const times = [
    h("text", { x: x(from), y: HEIGHT - 4 }, `${Math.round((to - from) / 60)} min ago`),
    h("text", { x: x(to), y: HEIGHT - 4, "text-anchor": "end" }, "now"),
  ];
  const marks = shown.map((line, index) =>
    h("g", { class: seriesClass(index) }, marksOf(line, measure, x, y)),
  );
  const hasData = isContinuous ? highest > 0 : values.length > 0;
  const mean = values.reduce((one, other) => one + other, 0) / values.length;
  const headline = !hasData
    ? "No data yet"
    : isContinuous
      ? `peak ${format(highest)}`
      : `mean ${format(mean)}`;
  const props = { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": `${title}: ${headline}` };
  const caption = h("figcaption", null, h("h2", null, title), h("span", { class: "muted" }, headline));
  return h("figure", { class: "card plot" }, caption, h("svg", props, grid, times, marks));
}

function marksOf({ name, points }, { format, isContinuous }, x, y) {
  if (!points.length) return null;
  const path = points.map(([time, value]) => `${x(time).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
  const area = `${x(points[0][0])},${y(0)} ${path} ${x(points.at(-1)[0])},${y(0)}`;
  if (isContinuous) return [h("polygon", { points: area }), h("polyline", { points: path })];
  const dots = points.map(([time, value]) => {
    const hint = h("title", null, `${name}, ${clock(time * 1000)}: ${format(value)}`);
    return h("circle", { cx: x(time), cy: y(value), r: 3 }, hint);
  });
  return [h("polyline", { class: "faint", points: path }), dots];
}
