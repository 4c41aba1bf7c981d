// The block that shows a call: its start, its arguments, and its result, images or error.

import { h, memo } from "../dom.js";
import { clock, count, duration } from "../format.js";
import { coloured } from "../markdown/views.js";
import { badge, copyButton, icon } from "../widgets.js";
import { isOpen } from "./answer.js";
import { isUndecided } from "./approvals.js";
import { argumentsView } from "./arguments.js";
import { errorText } from "./results.js";

const MAX_SHOWN_LENGTH = 50_000;
// The browser times a call by its events, and those of a quick call arrive together.
const MIN_SHOWN_SECONDS = 0.1;
const IMAGE = /^data:image\/[\w.+-]+;base64,/;
const DECIDED = { allowed: "Allowed", denied: "Denied", withdrawn: "Withdrawn" };
const UNCONFIRMED =
  "You allowed this call and no result came. If the approval arrived, the call may have run, and it will " +
  "not run twice. If not, it runs only if you allow it again.";

function callName({ name, server }) {
  return h("span", { class: "call-name" }, server && h("span", { class: "muted" }, `${server} / `), name);
}

function block({ tone, state, iconName = "tool", name, server, time, open = true }, ...body) {
  const seconds = (time?.ended - time?.started) / 1000;
  const took = seconds >= MIN_SHOWN_SECONDS ? ` · ${duration(seconds)}` : "";
  const summary = h(
    "summary",
    null,
    icon(iconName),
    callName({ name, server }),
    time && h("span", { class: "call-time" }, clock(time.started) + took),
    badge(tone, state),
    icon("chevron"),
  );
  return h("details", { class: `card call ${tone}`, open }, summary, body);
}

function section(label, text, language = "") {
  const hidden = text.length - MAX_SHOWN_LENGTH;
  return h(
    "div",
    { class: `call-section ${label.toLowerCase()}` },
    h("div", { class: "call-label" }, label, copyButton(`Copy ${label.toLowerCase()}`, text)),
    h("pre", null, coloured(text.slice(0, MAX_SHOWN_LENGTH), language)),
    hidden > 0 && h("p", { class: "muted" }, `${count(hidden)} more characters. Copy gives them all.`),
  );
}

function remark(text) {
  return h("p", { class: "call-section muted" }, text);
}

function images(item) {
  const shown = (item.images ?? []).map((url, index) =>
    IMAGE.test(url)
      ? h("img", { src: url, alt: `Image ${index + 1} from ${item.name}` })
      : h("p", { class: "muted" }, "An image that is not part of the result was not loaded."),
  );
  return shown.length > 0 && h("div", { class: "call-section images" }, shown);
}

function stateOf(item) {
  if (isOpen(item)) return { tone: "busy", state: "Running", iconName: "spinner" };
  if (item.status === "incomplete") return { tone: "busy", state: "Interrupted" };
  if (/may have run/.test(errorText(item.error ?? ""))) return { tone: "busy", state: "May have run" };
  return item.error || item.status === "failed"
    ? { tone: "bad", state: "Failed" }
    : { tone: "good", state: "Done" };
}

/** `cut` is the number of the result's characters that the model gets, if the user has shortened it. */
export function serverCall(item, time, cut) {
  return memo(item, [time?.ended, cut], () =>
    block(
      {
        iconName: item.approval_request_id ? "shield" : "tool",
        ...stateOf(item),
        name: item.name,
        server: item.server_label,
        time,
      },
      argumentsView(item, !isOpen(item) || item.status === "calling"),
      item.output && section("Result", item.output),
      images(item),
      item.error && section("Error", errorText(item.error)),
      cut === 0 && remark("The model no longer gets this result."),
      cut > 0 && remark(`The model now gets only the first ${count(cut)} characters of this result.`),
      item.status === "incomplete" &&
        !item.error &&
        remark("This call began, and its result never came. It may have run."),
    ),
  );
}

/** Once the call has begun, its own block replaces this one. */
export function approval({ request: item, state }, chat) {
  if (state === "called") return null;
  const head = { name: item.name, server: item.server_label, iconName: "shield" };
  const shown = memo(item, [], () => argumentsView(item, true));
  const unsent = chat.decisions.has(item.id) && (chat.decisions.get(item.id) ? "allowed" : "denied");
  if (unsent || !isUndecided({ state })) {
    return block({ ...head, tone: "plain", state: DECIDED[state] ?? DECIDED[unsent], open: false }, shown);
  }
  const disabled = chat.conversations.isBusy || !chat.isModelServed;
  const button = (label, kind, onclick) => h("button", { class: kind, disabled, onclick }, label);
  const buttons = h(
    "div",
    { class: "call-section choices", role: "group", "aria-label": `Run ${item.name}?` },
    h("p", null, "Run ", callName(head), "?"),
    button("Allow once", "button primary", () => chat.decide([item], true)),
    button("Deny", "button", () => chat.decide([item], false)),
    chat.mayAlwaysAllow(item) &&
      button(`Always allow ${item.server_label}`, "button quiet", () => chat.alwaysAllow(item.server_label)),
  );
  const why = state === "unconfirmed" && remark(UNCONFIRMED);
  return block({ ...head, tone: "busy", state: "Needs approval" }, shown, why, buttons);
}

export function clientCall(item, time) {
  const head = { tone: "plain", state: "Not run", name: item.name, server: item.namespace, time };
  return block(
    head,
    argumentsView(item, !isOpen(item)),
    remark("The model called a tool that was not offered. Nothing ran."),
  );
}

export function otherItem(item, time) {
  const head = { tone: "plain", state: String(item.status ?? "Item"), name: item.type, time };
  return memo(item, [time?.ended], () => block(head, section("Item", JSON.stringify(item, null, 2), "json")));
}
