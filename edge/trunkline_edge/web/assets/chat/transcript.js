// The view of a conversation's exchanges.

import { h, memo } from "../dom.js";
import { count, counted, duration, percent, rate } from "../format.js";
import { markdown } from "../markdown/views.js";
import { copyButton, icon, iconButton, notice } from "../widgets.js";
import { isOpen } from "./answer.js";
import { approvalRequests, approvalStates } from "./approvals.js";
import { attachmentsOf, attachmentViews } from "./attachments.js";
import { parentOf, versionsByParent } from "./branches.js";
import { approval, clientCall, otherItem, serverCall } from "./calls.js";
import {
  answerText,
  groupedAttempts,
  hasOverflowed,
  isClientCall,
  isMessage,
  isQuestion,
  keptOutput,
  mayHideCalls,
  standingAttempt,
  textOf,
  wasTooLong,
} from "./history.js";
import { cutsOf, largestResult } from "./results.js";

// A rate over less time than this would measure how deltas are batched.
const MIN_RATE_SECONDS = 0.2;
const CUT_OFF = new Map([
  ["max_output_tokens", "The answer reached its limit of tokens."],
  ["content_filter", "The upstream's content filter ended the answer."],
]);

export function transcript(chat) {
  const { exchanges, edited, conversations } = chat;
  const shared = { chat, edited, approvals: approvalStates(exchanges), cuts: cutsOf(exchanges) };
  const byParent = versionsByParent(conversations.current.exchanges);
  const positions = new Map(exchanges.map((exchange, index) => [exchange, index]));
  return groupedAttempts(exchanges).flatMap((attempts) => {
    const standing = standingAttempt(attempts);
    return attempts.map((exchange) => {
      const [previous, next] = [-1, 1].map((step) => exchanges[positions.get(exchange) + step]);
      const versions = byParent.get(parentOf(exchange));
      const build = () => exchangeView({ ...shared, exchange, previous, next, attempts, standing, versions });
      // Later exchanges change an approval request's block.
      if (!next || approvalRequests(exchange).length) return build();
      const cuts = exchange.output.map((item) => shared.cuts.get(item.id));
      const controls = [exchange === edited, versions.length, versions.length > 1 && conversations.isBusy];
      return memo(exchange, [exchange.output, exchange.status, next, standing, ...controls, ...cuts], build);
    });
  });
}

function exchangeView(place) {
  const { exchange, next, standing, chat } = place;
  const output = keptOutput(exchange, exchange === standing);
  const views = exchange.output.map((item, index) => itemView(item, index, place));
  const hasOtherAnswer = exchange.output.slice(output.length).some(isMessage);
  const label = exchange.number < standing.number ? "Earlier answer" : "Unfinished retry";
  const isRunning = !next && chat.conversations.isBusy;
  const isWriting = output.some((item, index) => !exchange.times[index]?.ended);
  const isReplaced = next?.isRetry && exchange !== standing;
  return h(
    "article",
    { class: "exchange", key: `${exchange.id}/${parentOf(exchange)}`, "aria-busy": String(isRunning) },
    exchange.input.filter(isQuestion).map((item) => question(item, place)),
    exchange.lacksTools &&
      !isReplaced &&
      notice("busy", "Sent without tools: the servers could not be listed."),
    views.slice(0, output.length),
    hasOtherAnswer && fold("retry", label, h("div", { class: "stack" }, views.slice(output.length))),
    mayHideCalls(exchange) && notice("busy", "Always-allowed tools may have run without showing here."),
    isRunning &&
      !isWriting &&
      h("div", { class: "dots", role: "img", "aria-label": "Waiting" }, h("i"), h("i"), h("i")),
    !isRunning && !isReplaced && [ending(place), !next && cutOffer(place), footer(exchange, next, chat)],
  );
}

function question(item, place) {
  const { exchange, edited, versions, chat } = place;
  const text = textOf(item);
  const attached = memo(item, [], () =>
    h("div", { class: "attachments" }, attachmentViews(attachmentsOf(item))),
  );
  const actions = h(
    "div",
    { class: "actions" },
    text && copyButton("Copy message", text),
    iconButton("pencil", "Edit message", () => chat.edit(exchange)),
    versions.length > 1 && versionPager(place),
  );
  return h(
    "div",
    { class: exchange === edited ? "question edited" : "question" },
    h("h2", { class: "unseen" }, "You"),
    attached,
    text && h("div", { class: "bubble" }, text),
    actions,
  );
}

function versionPager({ exchange, versions, chat }) {
  const index = versions.indexOf(exchange);
  const button = (iconName, label, version) =>
    iconButton(iconName, label, () => chat.showVersion(version), !version || chat.conversations.isBusy);
  return h(
    "div",
    { class: "versions" },
    button("back", "Earlier version", versions[index - 1]),
    `${index + 1} / ${versions.length}`,
    button("chevron", "Later version", versions[index + 1]),
  );
}

function itemView(item, index, place) {
  const { exchange, previous, approvals, cuts, chat } = place;
  const time = exchange.times[index];
  if (item.type === "message") return prose(item, time, exchange);
  if (item.type === "reasoning") return reasoning(item, time, prose(item, time, exchange));
  if (item.type === "mcp_list_tools") return listing(item, time, exchange, previous);
  if (item.type === "mcp_call") return serverCall(item, time, cuts.get(item.id));
  if (item.type === "mcp_approval_request") return approval(approvals.get(item.id), chat);
  return isClientCall(item) ? clientCall(item, time) : otherItem(item, time);
}

function prose(item, time, exchange) {
  const isComplete = exchange.status !== "running" || Boolean(time?.ended);
  return memo(item, [isComplete], () => markdown(textOf(item), item.type, isComplete));
}

function reasoning(item, time, body) {
  const seconds = (time.ended - time.started) / 1000;
  const took = seconds >= 1 ? ` for ${duration(seconds)}` : "";
  const label = isOpen(item) ? h("span", { class: "pulse" }, "Thinking…") : `Thought${took}`;
  const content = textOf(item).trim() ? body : h("p", null, "The model does not show this reasoning.");
  return fold("spark", label, content);
}

function fold(iconName, label, content) {
  return h("details", { class: "fold" }, h("summary", null, icon(iconName), label, icon("chevron")), content);
}

/** Shows a server's tool count, unless it is the same as in the previous exchange. */
function listing(item, time, exchange, previous) {
  const name = item.server_label;
  if (item.error) return notice("bad", h("strong", null, `${name} gave no tools. `), String(item.error));
  const line = (iconName, text) => h("div", { class: "listing" }, icon(iconName), text);
  if (!time.ended) return exchange.status === "running" && line("spinner", `Waiting for ${name}…`);
  const isSame = (earlier) => earlier.server_label === name && earlier.tools?.length === item.tools.length;
  return !previous?.output.some(isSame) && line("plug", `${name}: ${counted(item.tools.length, "tool")}`);
}

function ending({ exchange, attempts }) {
  const { status, error } = exchange;
  if (hasOverflowed(exchange) && wasTooLong(attempts)) {
    return notice("bad", `${error} Your next message takes the place of this one.`);
  }
  if (status === "failed") return notice("bad", error || "The answer failed.");
  if (status === "incomplete") return notice("busy", CUT_OFF.get(error) ?? "The answer is incomplete.");
  if (status === "interrupted") return notice("busy", error || "The connection ended before the answer did.");
  return status === "stopped" && notice("plain", "Stopped.");
}

/** After an overflow, offers to shorten the largest tool result and to retry. */
function cutOffer({ exchange, chat }) {
  const largest = hasOverflowed(exchange) && largestResult(chat.exchanges);
  if (!largest) return null;
  const { call, length, images, shorter } = largest;
  const size = [length > 0 && counted(length, "character"), images > 0 && counted(images, "image")];
  const button = (label, kept) => {
    const onclick = () => chat.retry({ [call.id]: kept });
    return h("button", { class: "button", disabled: !chat.isModelServed, onclick }, label);
  };
  return h(
    "div",
    { class: "card cut-offer" },
    h("p", null, `The largest tool result is from ${call.name}: ${size.filter(Boolean).join(" and ")}.`),
    shorter > 0 && button(`Cut it to ${count(shorter)} characters`, shorter),
    button("Remove it", 0),
  );
}

function footer(exchange, next, chat) {
  if (approvalRequests(exchange).length && exchange.status === "completed") return null;
  const text = answerText(exchange);
  const { output_tokens: tokens, input_tokens: read, input_tokens_details: details } = exchange.usage ?? {};
  const cached = details?.cached_tokens > 0 ? ` (${percent(details.cached_tokens / read)} cached)` : "";
  const figures = [
    exchange.model,
    read > 0 && `${count(read)} in${cached}`,
    tokens > 0 && `${counted(tokens, "token")} out`,
    exchange.firstTokenSeconds > 0 && `first after ${duration(exchange.firstTokenSeconds)}`,
    exchange.seconds > 0 && duration(exchange.seconds),
    tokens > 0 &&
      exchange.modelSeconds >= MIN_RATE_SECONDS &&
      `${rate(tokens / exchange.modelSeconds)} tokens/s`,
  ];
  return h(
    "footer",
    null,
    text && copyButton("Copy answer", text),
    !next && chat.isModelServed && iconButton("retry", "Retry", () => chat.retry()),
    figures.filter(Boolean).map((figure) => h("span", null, figure)),
  );
}
