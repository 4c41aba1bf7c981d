// The plots: one measure over time with a line for each model, and bars by day.

import { h } from "../dom.js";
import { clock } from "../format.js";

const HEIGHT = 130;
const MARGIN = { left: 52, right: 8, top: 10, bottom: 22 };
const COLOURS = 6;
// A card's padding and border.
const FRAME = 34;

export function seriesClass(index) {
  return `series-${index % COLOURS}`;
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((factor) => unit * factor >= value);
}

/** Draws the card and the axes. `marks` gets the functions that place a share of the width, and a value. */
function chart({ title, headline, format, values, top, ends, cardWidth }, marks) {
  const width = Math.max(200, cardWidth - FRAME);
  top ??= roundedUp(values.reduce((one, other) => Math.max(one, other), 0) || 1);
  const x = (share) => MARGIN.left + share * (width - MARGIN.left - MARGIN.right);
  const y = (value) => HEIGHT - MARGIN.bottom - (value / top) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  const grid = [0, top / 2, top].map((value) => [
    h("line", { x1: x(0), x2: x(1), y1: y(value), y2: y(value) }),
    h("text", { x: x(0) - 8, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
  const times = [
    h("text", { x: x(0), y: HEIGHT - 4 }, ends[0]),
    h("text", { x: x(1), y: HEIGHT - 4, "text-anchor": "end" }, ends[1]),
  ];
  const props = { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": `${title}: ${headline}` };
  const caption = h("figcaption", null, h("h2", null, title), h("span", { class: "muted" }, headline));
  return h("figure", { class: "card plot" }, caption, h("svg", props, grid, times, marks(x, y)));
}

/** `lines` holds each model's `{name, points}`. */
export function plot(measure, lines, { from, to }, cardWidth) {
  const { format } = measure;
  const shown = lines.map(({ name, points }) => ({ name, points: points.filter(([time]) => time >= from) }));
  const values = shown.flatMap(({ points }) => points.map(([, value]) => value));
  const [latest] = shown.flatMap(({ points }) => points).sort(([one], [other]) => other - one);
  const headline = latest ? `latest ${format(latest[1])}` : "None in this time";
  const ends = [`${Math.round((to - from) / 60)} min ago`, "now"];
  return chart({ ...measure, headline, values, ends, cardWidth }, (x, y) =>
    shown.map(({ name, points }, index) => {
      const place = ([time, value]) => [x((time - from) / (to - from)).toFixed(1), y(value).toFixed(1)];
      const dots = points.map((point) => {
        const [cx, cy] = place(point);
        const hint = h("title", null, `${name}, ${clock(point[0] * 1000)}: ${format(point[1])}`);
        return h("circle", { cx, cy, r: 3 }, hint);
      });
      return h(
        "g",
        { class: seriesClass(index) },
        h("polyline", { points: points.map(place).join(" ") }),
        dots,
      );
    }),
  );
}

/** `days` holds `[day, value]`, oldest first. */
export function dayBars(title, format, days, cardWidth) {
  const values = days.map(([, value]) => value);
  const headline = `at most ${format(Math.max(...values))}`;
  return chart({ title, headline, format, values, ends: [days[0][0], "today"], cardWidth }, (x, y) =>
    days.map(([day, value], index) => {
      const [left, right] = [x((index + 0.15) / days.length), x((index + 0.85) / days.length)];
      const props = {
        class: seriesClass(0),
        x: left,
        width: right - left,
        y: y(value),
        height: y(0) - y(value),
      };
      return h("rect", props, h("title", null, `${day}: ${format(value)}`));
    }),
  );
}
