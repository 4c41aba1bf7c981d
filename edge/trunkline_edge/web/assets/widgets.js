// The small parts that every view uses.

import { byId, h } from "./dom.js";

export function icon(name) {
  return h("svg", { class: `icon icon-${name}`, "aria-hidden": "true" }, h("use", { href: `#i-${name}` }));
}

export function iconButton(name, label, onclick, disabled = false) {
  return h(
    "button",
    { class: "icon-button", "aria-label": label, title: label, onclick, disabled },
    icon(name),
  );
}

export function copyButton(label, text) {
  const onclick = async ({ currentTarget: button }) => {
    await copy(text);
    button.focus();
    button.classList.add("copied");
    announce("Copied.");
    setTimeout(() => button.classList.remove("copied"), 1500);
  };
  const props = { class: "icon-button copy", "aria-label": label, title: label, onclick };
  return h("button", props, icon("copy"), icon("check"));
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain HTTP from another machine, such as a phone, has no clipboard API.
  const field = Object.assign(document.createElement("textarea"), { value: text, className: "unseen" });
  document.body.append(field);
  field.select();
  document.execCommand("copy");
  field.remove();
}

export function saveFile(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** `tone` is "good", "busy", "bad" or "plain". */
export function badge(tone, text) {
  return h("span", { class: `badge ${tone}` }, text);
}

/** The server's messages put names and commands between backticks. */
export function withCode(text) {
  return text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", null, part) : part));
}

export function notice(tone, ...content) {
  const role = tone === "bad" ? "alert" : null;
  const shown = content.map((part) => (typeof part === "string" ? withCode(part) : part));
  return h("div", { class: `notice ${tone}`, role }, icon("alert"), h("div", null, shown));
}

/** What is wrong with some `Polled` routes, and with the last action on each. */
export function problemNotices(...sources) {
  const texts = sources.flatMap((source) => [
    source?.problem && `${source.problem} Trying again…`,
    source?.refusal,
  ]);
  return [...new Set(texts)].filter(Boolean).map((text) => notice("bad", text));
}

export function configAdvice(start) {
  const where = "`~/.config/trunkline/trunkline.toml`, or to the file that `serve` got with `--config`";
  return h("p", null, withCode(`${start} to ${where}. Then run \`trunkline reload\`.`));
}

export function emptyState(iconName, title, ...content) {
  return h("div", { class: "empty" }, icon(iconName), h("h2", null, title), content);
}

export function table(label, headings, rows) {
  const head = h(
    "tr",
    null,
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  const whole = h("table", null, h("thead", null, head), h("tbody", null, rows));
  return h("div", { class: "card table", role: "region", "aria-label": label, tabindex: 0 }, whole);
}

/** Announces text to screen readers, without showing it. */
export function announce(text) {
  byId("announcer").replaceChildren(text);
}
