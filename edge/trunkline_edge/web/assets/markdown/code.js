// Code, coloured by a pattern for each family of languages. A string or comment that is never closed runs
// to the end, so no pattern fails after a long scan.

import { h } from "../dom.js";
import { copyButton } from "../widgets.js";

const MAX_COLOURED_LENGTH = 100_000;
const DOUBLE = /"(?:\\.|[^"\\\n])*"?/;
const SINGLE = /(?<!\w)'(?:\\.|[^'\\\n])*'?/;
const PREFIXED = /\b[bfr]{1,2}'(?:\\.|[^'\\\n])*'?/;
const CHARACTER = /'(?:\\.|[^'\\\n])'/;
const TEMPLATE = /`(?:\\.|[^`\\])*`?/;
const TRIPLE = /"""[^]*?(?:"""|(?![^]))|'''[^]*?(?:'''|(?![^]))/;
const SLASHES = /\/\/.*|\/\*[^]*?(?:\*\/|(?![^]))/;
const HASH = /(?<!\S)#.*/;
const COMMON = {
  number: [/\b\d[\w.]*/],
  name: [/\b[A-Za-z_]\w*(?=\()/],
  type: [/\b[A-Z][a-z]\w*/],
};

function words(list) {
  return new RegExp(`\\b(?:${list.trim().split(/\s+/).join("|")})\\b`);
}

/** Where two kinds match at one place, the first wins. */
function grammar(kinds, flags = "") {
  const groups = Object.entries(kinds).map(
    ([kind, patterns]) => `(?<${kind}>${patterns.map((pattern) => pattern.source).join("|")})`,
  );
  return new RegExp(groups.join("|"), `gm${flags}`);
}

const BRACE_WORDS = words(`abstract as async await bool break case catch char class const continue default
  defer delete do double else enum export extends false final finally float fn for from fun func function go
  if impl implements import in instanceof int interface let long loop match mod mut namespace new nil null
  nullptr of override package private protected pub public range return self static struct super switch
  template this throw trait true try type typedef typeof undefined unsigned use using val var void while yield`);
const PYTHON_WORDS = words(`False None True and as assert async await break case class continue def del do
  elif else elsif end except finally for from global if import in is lambda match module nil nonlocal not or
  pass raise return self try while with yield`);
const SHELL_WORDS = words("case cd do done echo elif else esac export fi for function if in then while");
const SQL_WORDS = words(`alter and as asc by case create delete desc distinct drop else end from group having
  in index inner insert into is join key left limit not null on or order primary select set table then union
  update values when where with`);
const LITERALS = words("true false null");

const FAMILIES = Object.entries({
  "js javascript jsx mjs ts typescript tsx php": grammar({
    comment: [SLASHES],
    string: [DOUBLE, SINGLE, TEMPLATE],
    keyword: [BRACE_WORDS],
    ...COMMON,
  }),
  "c h cpp c++ cuda cs csharp c# go java kotlin rust rs swift scala zig proto protobuf": grammar({
    comment: [SLASHES],
    string: [DOUBLE, CHARACTER],
    keyword: [BRACE_WORDS, /^#\w+/],
    ...COMMON,
  }),
  "py python python3 rb ruby": grammar({
    comment: [HASH],
    string: [TRIPLE, DOUBLE, SINGLE, PREFIXED],
    keyword: [PYTHON_WORDS],
    ...COMMON,
  }),
  "sh bash zsh shell console dockerfile": grammar({
    comment: [HASH],
    string: [DOUBLE, SINGLE],
    keyword: [SHELL_WORDS],
    type: [/\$\{?\w+\}?/],
    number: [/(?<!\S)--?[\w-]+/],
  }),
  "json jsonc jsonl": grammar({
    name: [/"[^"\\\n]*"(?=:)/],
    string: [DOUBLE],
    keyword: [LITERALS],
    number: COMMON.number,
  }),
  "toml ini yaml yml": grammar({
    comment: [HASH],
    type: [/^\[.*/],
    name: [/(?<![\w.-])[\w.-]+(?= ?=|:\s)/],
    string: [DOUBLE, SINGLE],
    keyword: [LITERALS],
    number: COMMON.number,
  }),
  "html xml svg vue": grammar({
    comment: [/<!--[^]*?(?:-->|(?![^]))/],
    keyword: [/<\/?[\w:-]+|\/?>/],
    string: [DOUBLE],
    name: [/(?<![\w-])[\w-]+(?==)/],
  }),
  "css scss": grammar({
    comment: [/\/\*[^]*?(?:\*\/|(?![^]))/],
    string: [DOUBLE, SINGLE],
    name: [/(?<![\w-])[\w-]+(?=: )/],
    keyword: [/@[\w-]+/],
    number: [/#\w+/, ...COMMON.number],
  }),
  sql: grammar({ comment: [/--.*/], string: [SINGLE], keyword: [SQL_WORDS], number: COMMON.number }, "i"),
  "diff patch": grammar({ comment: [/^(?:@@|\*\*\*).*/], added: [/^\+.*/], removed: [/^-.*/] }),
});

export function coloured(code, language) {
  const pattern = FAMILIES.find(([names]) => names.split(" ").includes(language.toLowerCase()))?.[1];
  if (!pattern || code.length > MAX_COLOURED_LENGTH) return [code];
  const nodes = [];
  let at = 0;
  for (const match of code.matchAll(pattern)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    nodes.push(code.slice(at, match.index), h("span", { class: `code-${kind}` }, match[0]));
    at = match.index + match[0].length;
  }
  return [nodes, code.slice(at)];
}

export function codeBlock(code, language) {
  const bar = h("div", { class: "code-bar" }, language || "text", copyButton("Copy code", code));
  return h("div", { class: "code-block" }, bar, h("pre", null, h("code", null, coloured(code, language))));
}
