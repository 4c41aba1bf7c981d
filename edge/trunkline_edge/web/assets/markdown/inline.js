// The Markdown within a line or paragraph, in one pass. HTML is text, and an image is a link to it.

import { h } from "../dom.js";

const MAX_OPEN = 24;
const TOKEN = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|\n|<br ?\/?>|<?\bhttps?:\/\/(?=[\w[])/g;
const TARGET = /\(<?((?:[^\s()<>]|\([^\s()]{0,200}\)){0,2000})>?(?: "[^"\n]{0,200}")?\)/y;
const BARE_URL = /(?:[^\s<>()[\]"`*]|\([^\s()]{0,200}\)){0,2000}/y;
const SAFE_URL = /^(?:https?:\/\/|mailto:)/i;
const WORD = /[\p{L}\p{N}]/u;

export function inline(text) {
  return new InlineReader(text).read();
}

function link(url, children) {
  if (!SAFE_URL.test(url)) return h("span", null, children);
  return h("a", { href: url, title: url, target: "_blank", rel: "noopener noreferrer" }, children);
}

class InlineReader {
  #text;
  #at = 0;
  #nodes = [];
  // Marks that may yet be closed, each with its place among the nodes, where it stands as text till then.
  #open = [];
  // For each length, where the runs of that many backticks start, last first.
  #backticks = new Map();

  constructor(text) {
    this.#text = text;
    for (const run of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.#backticks.has(run[0].length)) this.#backticks.set(run[0].length, []);
      this.#backticks.get(run[0].length).push(run.index);
    }
  }

  read() {
    for (let token; (token = this.#match(TOKEN));) {
      this.#nodes.push(this.#text.slice(this.#at, token.index));
      this.#at = token.index + token[0].length;
      this.#take(token[0]);
    }
    this.#nodes.push(this.#text.slice(this.#at));
    return this.#nodesFrom(0);
  }

  #match(pattern) {
    pattern.lastIndex = this.#at;
    return pattern.exec(this.#text);
  }

  #take(token) {
    if (token[0] === "\\") this.#nodes.push(token[1]);
    else if (token[0] === "`") this.#code(token);
    else if ("*_~".includes(token[0])) this.#emphasis(token);
    else if (token.endsWith("[")) this.#opener(token);
    else if (token === "]") this.#linkEnd();
    else if (token.endsWith("//")) this.#bareUrl(token);
    else this.#nodes.push(h("br"));
  }

  /** Takes those nodes away, with neighbouring texts joined. */
  #nodesFrom(place) {
    const joined = [];
    for (const node of this.#nodes.splice(place)) {
      if (typeof node === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += node;
      else if (node !== "") joined.push(node);
    }
    return joined;
  }

  #opener(mark) {
    if (this.#open.length < MAX_OPEN) this.#open.push({ mark, place: this.#nodes.length });
    this.#nodes.push(mark);
  }

  #code(run) {
    const starts = this.#backticks.get(run.length) ?? [];
    while (starts.at(-1) < this.#at) starts.pop();
    if (!starts.length) return void this.#nodes.push(run);
    const code = this.#text.slice(this.#at, starts.at(-1)).replaceAll("\n", " ");
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    this.#nodes.push(h("code", null, isPadded ? code.slice(1, -1) : code));
    this.#at = starts.at(-1) + run.length;
  }

  #emphasis(run) {
    if (run.length > 3 || (run[0] === "~" && run.length !== 2)) return void this.#nodes.push(run);
    const before = this.#text[this.#at - run.length - 1] ?? " ";
    const after = this.#text[this.#at] ?? " ";
    // snake_case and 2*3*4 are not emphasis.
    const isInWord = WORD.test(before) && WORD.test(after) && (run[0] === "_" || run.length === 1);
    const canOpen = !isInWord && /\S/.test(after);
    let rest = run;
    while (rest && !isInWord && /\S/.test(before)) {
      const fitsRun = ({ mark }) => mark[0] === rest[0] && (!canOpen || mark === rest || mark.length === 3);
      const index = this.#open.findLastIndex(fitsRun);
      if (index < 0) break;
      rest = rest.slice(this.#closeEmphasis(index, rest.length));
    }
    if (rest && canOpen) this.#opener(rest);
    else this.#nodes.push(rest);
  }

  /** Gives the number of marks that it used. */
  #closeEmphasis(index, available) {
    const [{ mark, place }] = this.#open.splice(index);
    const used = Math.min(2, mark.length, available);
    const children = this.#nodesFrom(place + 1);
    this.#nodes.pop();
    if (mark.length > used) this.#opener(mark.slice(used));
    this.#nodes.push(h(mark[0] === "~" ? "del" : used === 2 ? "strong" : "em", null, children));
    return used;
  }

  #linkEnd() {
    const index = this.#open.findLastIndex(({ mark }) => mark.endsWith("["));
    const target = index >= 0 && this.#match(TARGET);
    if (!target) {
      if (index >= 0) this.#open.splice(index, 1);
      return void this.#nodes.push("]");
    }
    const [{ mark, place }] = this.#open.splice(index);
    const label = this.#nodesFrom(place + 1);
    this.#nodes[place] = link(target[1], [mark === "![" && "Image: ", label.length ? label : target[1]]);
    this.#at += target[0].length;
  }

  #bareUrl(token) {
    const rest = this.#match(BARE_URL)[0];
    let length = rest.length;
    while (length && ".,;:!?'_~".includes(rest[length - 1])) length--;
    const url = token.replace("<", "") + rest.slice(0, length);
    this.#at += length;
    if (token[0] === "<" && this.#text[this.#at] === ">") this.#at++;
    else if (token[0] === "<") this.#nodes.push("<");
    const isInLabel = this.#open.some(({ mark }) => mark.endsWith("["));
    this.#nodes.push(isInLabel ? url : link(url, url));
  }
}
