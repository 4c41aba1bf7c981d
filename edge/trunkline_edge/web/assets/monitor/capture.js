// The capture view: starts a capture of this key's requests, and shows what each sent and got.

import { Polled, reasonOf, request } from "../api.js";
import { byId, h, memo, patch } from "../dom.js";
import { clock, count } from "../format.js";
import { copyButton, emptyState, icon, notice, problemNotices, saveFile } from "../widgets.js";
import { outcomeBadge } from "./figures.js";

const MAX_SHOWN = 200_000;
// Control characters and those that reorder text would hide what a prompt says.
const UNSEEN = /(?![\n\t])[\p{Cc}\p{Bidi_Control}]/gu;

function revealed(text) {
  return text.replace(UNSEEN, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** Indents JSON by its text alone, since parsing would round numbers and reorder keys. */
function indented(json) {
  let depth = 0;
  const lineBreak = () => `\n${"  ".repeat(Math.min(Math.max(depth, 0), 20))}`;
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"?|\{\}|\[\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return (depth++, token + lineBreak());
    if (token === "}" || token === "]") return (depth--, lineBreak() + token);
    return token === "," ? token + lineBreak() : token === ":" ? ": " : token.trim();
  });
}

function textBlock(title, text, isJson) {
  // The end of a long prompt is what the model answers, so the middle is left out.
  const whole = isJson && text.startsWith("{") ? indented(text) : text;
  const gap = `\n\n[${count(whole.length - MAX_SHOWN)} more characters. Copy or save to get all.]\n\n`;
  const shown =
    whole.length > MAX_SHOWN ? whole.slice(0, MAX_SHOWN / 2) + gap + whole.slice(-MAX_SHOWN / 2) : whole;
  const bar = h("div", { class: "code-bar" }, h("span", null, revealed(title)), copyButton("Copy", text));
  return h("div", { class: "code-block" }, bar, h("pre", { tabindex: 0 }, revealed(shown)));
}

function generationBlocks({ model, upstream, prompt, reply }, index, all) {
  const round = all.length > 1 ? `${index + 1}. ` : "";
  return [
    textBlock(
      upstream ? `${round}Request to ${upstream}, for ${model}` : `${round}Prompt for ${model}`,
      prompt,
      upstream,
    ),
    textBlock(`${round}Raw reply`, reply),
  ];
}

function wholeRequest(captured) {
  const name = `capture-${captured.number}.json`;
  const save = () => saveFile(name, JSON.stringify(captured, null, 2));
  return [
    captured.is_cut && notice("busy", "The capture ran out of room, so some of this text is missing."),
    captured.error && notice("bad", revealed(captured.error)),
    textBlock("The client sent", captured.body, true),
    captured.generations.map(generationBlocks),
    captured.calls.map((call) => textBlock(`Call of ${call.name}`, call.arguments, true)),
    h(
      "div",
      { class: "lead" },
      h("span", null, "Replay it with ", h("code", null, `trunkline explain ${name}`)),
      h("button", { class: "button", onclick: save }, icon("save"), "Save"),
    ),
  ];
}

function status({ key, is_on: isOn, max_requests: most, ends, erased, requests }) {
  const [end, erasure] = [ends, erased].map((seconds) => clock(seconds * 1000));
  const whose = ["the key ", h("b", null, key)];
  if (isOn) return ["Capturing for ", whose, `: ${requests.length} of ${most} requests, until ${end}.`];
  return erased
    ? `The capture has ended. It is erased at ${erasure}.`
    : ["No prompt of ", whose, " is being kept."];
}

export class CaptureView {
  #element = byId("capture");
  #state = new Polled("capture", () => (this.#element.hidden ? 3_600_000 : 1000));
  // The requests that were opened, by their start time, which no later capture repeats.
  #opened = new Map();

  constructor() {
    this.#state.addEventListener("change", () => this.#take());
  }

  refresh() {
    return this.#state.refresh();
  }

  /** Forgets the text that the edge has erased, and fetches again what has gone on since. */
  #take() {
    for (const [started, { outcome }] of this.#opened) {
      const summary = this.#state.value.requests.find((each) => each.started === started);
      if (!summary) this.#opened.delete(started);
      else if (outcome === "running") this.#fetch(summary);
    }
    this.#draw();
  }

  async #fetch({ number, started }) {
    const whole = await request(`capture/${number}`)
      .then((answer) => answer.json())
      .catch((error) => ({ problem: reasonOf(error) }));
    this.#opened.set(started, whole);
    this.#draw();
  }

  #entry(summary) {
    const { number, started, api, model, id } = summary;
    const whole = this.#opened.get(started);
    const ontoggle = ({ target }) => void (target.open ? this.#fetch(summary) : this.#opened.delete(started));
    const facts = h("span", { class: "muted" }, `${clock(started * 1000)} · ${api} · ${id}`);
    const head = h(
      "summary",
      null,
      icon("chevron"),
      h("b", null, `${number}. ${model}`),
      outcomeBadge(summary),
      facts,
    );
    const body =
      whole &&
      memo(whole, [], () =>
        h("div", { class: "stack" }, whole.problem ? notice("bad", whole.problem) : wholeRequest(whole)),
      );
    return h("details", { class: "card captured", key: started, ontoggle }, head, body);
  }

  #draw() {
    const { value } = this.#state;
    if (!value) return patch(byId("capture-content"), problemNotices(this.#state));
    const start = () => this.#state.act("capture", {}, "The capture did not start.");
    const erase = () => this.#state.act("capture", undefined, "The capture was not erased.", "DELETE");
    const button = value.erased
      ? h("button", { class: "button", onclick: erase }, icon("trash"), "Erase")
      : h("button", { class: "button primary", onclick: start }, "Start a capture");
    const purpose =
      "A capture keeps this key's next requests in the server's memory for a short time: what the client sent, the prompt, the raw reply and the calls. No other key can read it.";
    const none = emptyState(
      "eye",
      value.is_on ? "Waiting for a request" : "See what an agent sends",
      h("p", null, purpose),
    );
    patch(
      byId("capture-content"),
      h("div", { class: "lead" }, h("span", null, status(value)), button),
      problemNotices(this.#state),
      value.requests.length ? value.requests.map((summary) => this.#entry(summary)) : none,
    );
  }
}
