// Shows a call's arguments in full, because a user must be able to read all that they allow.
// Text is shown as text, and an edit as a diff. Whatever that would misstate is shown as its JSON.

import { h } from "../dom.js";
import { coloured } from "../markdown/views.js";
import { copyButton } from "../widgets.js";

const STRING = /"[^"\\]*(?:\\.[^"\\]*)*"?/.source;
// Characters that reorder or hide text could make one path read as another.
const HIDDEN = /(?![\n\t])[\p{Cf}\p{Cc}\p{Cs}]/gu;
const MAX_DEPTH = 12;

export function argumentsView(item, isComplete) {
  const json = String(item.arguments ?? item.input ?? "");
  const fields = isComplete && losslessly(json);
  const label = h("div", { class: "call-label" }, "Arguments", copyButton("Copy arguments", json));
  const shown = isRecord(fields) ? fieldsView(fields, 0) : code(indented(json), "json", isComplete);
  return h("div", { class: "call-section arguments" }, label, shown);
}

/** Parses JSON, unless that would round a number, hide a repeated key or change the order. */
function losslessly(json) {
  try {
    const value = JSON.parse(json);
    const respelled = (token) => token.trim() && JSON.stringify(JSON.parse(token));
    return json.replace(new RegExp(`${STRING}|\\s+`, "g"), respelled) === JSON.stringify(value) && value;
  } catch {
    return false;
  }
}

function isRecord(value) {
  return (
    Boolean(value) && typeof value === "object" && !Array.isArray(value) && Object.keys(value).length > 0
  );
}

function visible(text) {
  return text.replace(HIDDEN, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`);
}

function code(text, language, isComplete) {
  return h("pre", null, coloured(visible(text), language, isComplete));
}

function fieldsView(fields, depth) {
  const [oldName, newName] = editNames(fields);
  const path = fields.path ?? fields.file_path;
  const language = typeof path === "string" && /\.(\w{1,8})$/.exec(path)?.[1];
  const row = (name, view) => h("div", null, h("dt", null, visible(name)), h("dd", null, view));
  const rows = Object.entries(fields).map(([name, value]) => {
    if (name === oldName) return row(`${oldName} → ${newName}`, diff(value, fields[newName]));
    return (
      name !== newName && row(name, valueView(value, /patch|diff/i.test(name) ? "diff" : language, depth))
    );
  });
  return h("dl", null, rows);
}

function valueView(value, language, depth) {
  if (typeof value === "string" && value.includes("\n"))
    return h("div", { class: "text" }, code(value, language));
  if (typeof value === "string" && value && value === value.trim()) return code(value);
  const records = Array.isArray(value) ? value : [value];
  if (depth < MAX_DEPTH && records.length && records.every(isRecord)) {
    return records.map((record) => fieldsView(record, depth + 1));
  }
  return code(indented(JSON.stringify(value)), "json");
}

/** The two fields of a replacement, as in `oldText` and `newText`, or `old_string` and `new_string`. */
function editNames(fields) {
  const pairs = Object.keys(fields).map((name) => [name, name.replace(/^old/, "new")]);
  const isText = (name) => typeof fields[name] === "string";
  return pairs.find((pair) => pair[0] !== pair[1] && pair.every(isText)) ?? [];
}

/** All lines of both texts. Those that they share at the start and the end are shown once. */
function diff(before, after) {
  const [old, fresh] = [before, after].map((text) => (text ? visible(text).split("\n") : []));
  const most = Math.min(old.length, fresh.length);
  let [head, tail] = [0, 0];
  while (head < most && old[head] === fresh[head]) head++;
  while (head + tail < most && old.at(-1 - tail) === fresh.at(-1 - tail)) tail++;
  const run = (tag, mark, lines) => lines.length > 0 && h(tag, null, mark + lines.join(`\n${mark}`));
  const runs = [
    run("span", "  ", old.slice(0, head)),
    run("del", "- ", old.slice(head, old.length - tail)),
    run("ins", "+ ", fresh.slice(head, fresh.length - tail)),
    run("span", "  ", old.slice(old.length - tail)),
  ];
  return h("div", { class: "text diff" }, h("pre", null, runs));
}

/** Indents JSON without parsing it. */
function indented(json) {
  if (json.length < 80 || !/^[{[]/.test(json)) return json;
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.max(0, Math.min(depth, MAX_DEPTH)))}`;
  return json.replace(new RegExp(`${STRING}|\\{\\}|\\[\\]|[{}[\\],:]|\\s+`, "g"), (token) => {
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
    if (token === "{" || token === "[" || token === ",") return token + newLine();
    if (token === "}" || token === "]") return newLine() + token;
    return token === ":" ? ": " : token.trim() && token;
  });
}
