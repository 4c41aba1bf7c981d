// The monitor's first three cards: how fast it is, what failed and why, and which cache miss cost time.

import { h } from "../dom.js";
import { count, counted, duration, rate } from "../format.js";
import { withCode } from "../widgets.js";
import { NONE, tile } from "./figures.js";
import { failureText, missText } from "./notes.js";
import { speedOf } from "./series.js";

const LINES = 3;

function median(values) {
  const sorted = values.toSorted((one, other) => one - other);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

function ago(seconds) {
  const [unit, length] =
    [
      ["d", 86_400],
      ["h", 3600],
      ["min", 60],
    ].find(([, least]) => seconds >= least) ?? [];
  return unit ? `${Math.floor(seconds / length)} ${unit} ago` : "just now";
}

function line(source, text) {
  return h("p", null, h("span", { class: "source" }, source.filter(Boolean).join(" · ")), text);
}

function speedTile(requests) {
  const timed = requests.filter((request) => speedOf(request) !== null);
  if (!timed.length) return tile("Speed", "plain", NONE, line([], "No answer was long enough to time."));
  const lines = [...Map.groupBy(timed, ({ model }) => model)].slice(0, LINES).map(([model, own]) => {
    const waits = own.map((request) => request.first_token_seconds).filter((seconds) => seconds !== null);
    const wait = waits.length > 0 && `, first token after ${duration(median(waits))}`;
    return line(
      [model, `median of ${count(own.length)}`],
      [`${rate(median(own.map(speedOf)))} tokens/s`, wait],
    );
  });
  const unit = h("small", null, ` tokens/s ${timed[0].seconds === null ? "now" : "in the last answer"}`);
  return tile("Speed", "", [rate(speedOf(timed[0])), unit], lines);
}

/** Requests that went wrong in the same way share a line, so that a client's retries hide no other fault. */
function failureTile(requests, now) {
  const troubled = requests.filter(({ error, warnings }) => error || warnings.length);
  if (!troubled.length) return tile("Failures", "good", "None");
  const failed = troubled.filter(({ error }) => error);
  const warned = troubled.length - failed.length;
  const kinds = Map.groupBy(troubled, ({ model, error, warnings }) => `${model} ${error ?? warnings[0]}`);
  const lines = [...kinds.values()].slice(0, LINES).map(([last, ...others]) => {
    const source = [last.model, ago(now - last.started), others.length > 0 && `${others.length + 1} times`];
    return line(source, last.error ? failureText(last) : withCode(last.warnings[0]));
  });
  const rest = h("small", null, " failed", warned > 0 && `, ${count(warned)} with a warning`);
  return tile("Failures", failed.length ? "bad" : "busy", [count(failed.length), rest], lines);
}

function missTile(requests, now) {
  const missed = requests.filter((request) => request.cache_miss);
  if (!missed.length) return tile("Cache misses", "good", ["None", h("small", null, " that cost time")]);
  missed.sort((one, other) => other.cache_miss.seconds - one.cache_miss.seconds);
  const lost = missed.reduce((sum, request) => sum + request.cache_miss.seconds, 0);
  const lines = missed
    .slice(0, LINES)
    .map((request) => line([request.model, ago(now - request.started)], missText(request)));
  const rest = h("small", null, ` lost in ${counted(missed.length, "request")}`);
  return tile("Cache misses", "busy", [duration(lost), rest], lines);
}

export function answerTiles({ requests, now }) {
  return [speedTile(requests), failureTile(requests, now), missTile(requests, now)];
}
