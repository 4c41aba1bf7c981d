// Markdown's blocks. Each reader takes the lines and a place in them, and gives `{node, end}` or null.

import { h } from "../dom.js";
import { codeBlock } from "./code.js";
import { inline } from "./inline.js";

// Deeper quotes and lists are text, which bounds both the recursion and how often a line is read.
const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)(?!`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) /;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;
const TASK = /^\[([ xX])\] /;

/** Each block with the number of its first line. */
export function readBlocks(lines, depth = 0) {
  const readers = depth < MAX_DEPTH ? [fence, heading, rule, quote, list, table, paragraph] : [paragraph];
  const blocks = [];
  for (let start = 0; start < lines.length;) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    let block;
    for (const read of readers) block ??= read(lines, start, depth);
    blocks.push({ node: block.node, start });
    start = block.end;
  }
  return blocks;
}

function nested(lines, depth) {
  return readBlocks(lines, depth + 1).map((block) => block.node);
}

function isBlank(line) {
  return line.trim() === "";
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;
}

function outdented(line, width) {
  let at = 0;
  for (let taken = 0; taken < width && /[ \t]/.test(line[at] ?? ""); at++) taken += line[at] === " " ? 1 : 4;
  return line.slice(at);
}

function endOfRun(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

function fence(lines, start) {
  const [opening, indent, marks] = FENCE.exec(lines[start]) ?? [];
  if (!opening) return null;
  const closes = (line) =>
    indentOf(line) < indent.length + 4 && line.trim().startsWith(marks) && /^[`~]+$/.test(line.trim());
  const end = endOfRun(lines, start + 1, (line) => !closes(line));
  const code = lines.slice(start + 1, end).map((line) => outdented(line, indent.length));
  const language = /^[\w+#-]{0,24}/.exec(lines[start].slice(opening.length).trim())[0];
  return { node: codeBlock(code.join("\n"), language), end: end + 1 };
}

function heading(lines, start) {
  const [opening, marks] = HEADING.exec(lines[start]) ?? [];
  if (!opening) return null;
  // The page's own headings are above these.
  const tag = `h${Math.min(marks.length + 1, 6)}`;
  return { node: h(tag, null, inline(lines[start].slice(opening.length).trim())), end: start + 1 };
}

function rule(lines, start) {
  const marks = lines[start].replaceAll(" ", "");
  return /^(?:-{3,}|\*{3,}|_{3,})$/.test(marks) ? { node: h("hr"), end: start + 1 } : null;
}

function quote(lines, start, depth) {
  const end = endOfRun(lines, start, (line) => QUOTE.test(line));
  if (end === start) return null;
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { node: h("blockquote", null, nested(inner, depth)), end };
}

function list(lines, start, depth) {
  const first = ITEM.exec(lines[start]);
  if (!first) return null;
  const items = [];
  let end = start;
  while (end < lines.length) {
    const marker = ITEM.exec(lines[end]);
    if (!marker || !marker[2] !== !first[2] || rule(lines, end)) break;
    // Models indent what an item holds by two spaces or more, whatever the width of its marker.
    const isInside = (line) => isBlank(line) || indentOf(line) >= marker[1].length + 2;
    const next = endOfRun(lines, end + 1, isInside);
    const rest = lines.slice(end + 1, next).map((line) => outdented(line, marker[0].length));
    items.push(listItem(lines[end].slice(marker[0].length), rest, depth));
    end = next;
  }
  return { node: first[2] ? h("ol", { start: Number(first[2]) }, items) : h("ul", null, items), end };
}

function listItem(line, rest, depth) {
  const task = TASK.exec(line);
  const box = task && h("input", { type: "checkbox", disabled: true, checked: task[1] !== " " });
  return h("li", task && { class: "task" }, box, nested([line.replace(TASK, "")].concat(rest), depth));
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** The columns' alignments, if a table starts here. */
function columnsAt(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return null;
  const dashes = cellsOf(lines[start + 1]);
  const isTable = dashes.length && dashes.every((cell) => /^:?-+:?$/.test(cell));
  if (!isTable || dashes.length !== cellsOf(lines[start]).length) return null;
  return dashes.map((cell) => (!cell.endsWith(":") ? null : cell.startsWith(":") ? "center" : "right"));
}

function table(lines, start) {
  const columns = columnsAt(lines, start);
  if (!columns) return null;
  const end = endOfRun(lines, start + 2, (line) => line.includes("|"));
  const row = (line, tag) =>
    h(
      "tr",
      null,
      cellsOf(line).map((cell, index) => h(tag, { class: columns[index] }, inline(cell))),
    );
  const body = lines.slice(start + 2, end).map((line) => row(line, "td"));
  const whole = h("table", null, h("thead", null, row(lines[start], "th")), h("tbody", null, body));
  return { node: h("div", { class: "card table" }, whole), end };
}

function paragraph(lines, start) {
  const goesOn = (line, at) =>
    !isBlank(line) &&
    ![FENCE, HEADING, QUOTE, ITEM].some((opening) => opening.test(line)) &&
    !rule(lines, at) &&
    !columnsAt(lines, at);
  const end = endOfRun(lines, start + 1, goesOn);
  const text = lines.slice(start, end).map((line) => line.trim());
  return { node: h("p", null, inline(text.join("\n"))), end };
}
