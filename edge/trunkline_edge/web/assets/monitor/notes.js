// What the monitor says about one request: why it failed, what went wrong on the way, and what was mended.

import { h } from "../dom.js";
import { count, counted, duration } from "../format.js";
import { withCode } from "../widgets.js";

export function failureText({ status, error, reason }) {
  return [h("b", { class: "bad" }, `${status} ${error}`), " ", withCode(reason)];
}

export function missText({ cache_miss: miss }) {
  const loss = `${duration(miss.seconds)} for ${counted(miss.tokens, "uncached token")}.`;
  return [h("b", { class: "busy" }, loss), " ", miss.cause];
}

function repairNote({ written_name: written, name, has_new_arguments: hasNewArguments }) {
  const names =
    written === name ? h("code", null, name) : [h("code", null, written), " → ", h("code", null, name)];
  return ["Repaired ", names, hasNewArguments && (written === name ? "’s arguments" : " and its arguments")];
}

/** Gives a note such as "2 repairs: patch lines, name marker", or nothing if there were none. */
function kindsNote(counts, one, many) {
  const entries = Object.entries(counts);
  const total = entries.reduce((sum, [, times]) => sum + times, 0);
  const kinds = entries.map(([kind, times]) => kind.replaceAll("_", " ") + (times > 1 ? ` ×${times}` : ""));
  return total > 0 && `${count(total)} ${total === 1 ? one : many}: ${kinds.join(", ")}`;
}

export function notes(request) {
  const all = [
    request.error && failureText(request),
    ...request.warnings.map((warning) => h("span", { class: "busy" }, withCode(warning))),
    request.cache_miss && missText(request),
    request.calls > 0 && counted(request.calls, "call"),
    kindsNote(request.retry_counts, "retry", "retries"),
    kindsNote(request.repair_counts, "repair", "repairs"),
    ...request.repairs.map(repairNote),
    ...request.left_out.map((name) => ["Left out ", h("code", null, name)]),
    (request.error || request.warnings.length > 0) && h("code", { class: "request-id" }, request.id),
  ];
  return all.filter(Boolean).map((note) => h("span", null, note));
}
