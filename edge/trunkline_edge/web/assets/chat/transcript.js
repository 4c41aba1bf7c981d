// The view of a conversation's exchanges.

import { h, memo } from "../dom.js";
import { counted, duration, rate } from "../format.js";
import { MarkdownStream } from "../markdown/stream.js";
import { copyButton, icon, iconButton, notice } from "../widgets.js";
import { isOpen } from "./answer.js";
import { approval, clientCall, otherItem, serverCall } from "./calls.js";
import { approvalRequests, isClientCall, keptOutput, textOf } from "./history.js";

// A rate over less time than this would measure how deltas are batched.
const MIN_RATE_SECONDS = 0.2;
const CUT_OFF = new Map([
  ["max_output_tokens", "The answer reached its limit of tokens."],
  ["content_filter", "The upstream's content filter ended the answer."],
]);
const streams = new WeakMap();

export function transcript(exchanges, chat) {
  return exchanges.map((exchange, index) => {
    const next = exchanges[index + 1];
    const build = () => exchangeView(exchange, next, chat);
    return next ? memo(exchange, [exchange.output, exchange.status, next], build) : build();
  });
}

function exchangeView(exchange, next, chat) {
  const output = keptOutput(exchange, next);
  const isRunning = exchange.status === "running";
  const isWriting = output.some((item, index) => !exchange.times[index]?.ended);
  const isReplaced = next?.isRetry;
  return h(
    "article",
    { class: "exchange", key: `${exchange.id}/${exchange.number}`, "aria-busy": String(isRunning) },
    exchange.input.filter((item) => item.role === "user").map(question),
    exchange.lacksTools && !isReplaced && notice("busy", "Sent without tools: the servers could not be listed."),
    output.map((item, index) => itemView(item, index, exchange, next, chat)),
    isRunning && !isWriting && h("div", { class: "dots", role: "img", "aria-label": "Waiting" }, h("i"), h("i"), h("i")),
    !isRunning && !isReplaced && [ending(exchange), footer(exchange, next, chat)],
  );
}

function question(item) {
  const bubble = h("div", { class: "bubble" }, textOf(item));
  const who = h("h2", { class: "unseen" }, "You");
  return h("div", { class: "question" }, who, copyButton("Copy message", textOf(item)), bubble);
}

function itemView(item, index, exchange, next, chat) {
  const time = exchange.times[index];
  if (item.type === "message") return markdown(item, index, exchange);
  if (item.type === "reasoning") return reasoning(item, time, markdown(item, index, exchange));
  if (item.type === "mcp_list_tools") return listing(item, !time?.ended && exchange.status === "running");
  if (item.type === "mcp_call") return serverCall(item, time);
  if (item.type !== "mcp_approval_request") return (isClientCall(item) ? clientCall : otherItem)(item, time);
  if (!next) return approval(item, chat.decisions.get(item.id), exchange.status === "running" ? null : chat);
  return approval(item, next.input.some((given) => given.approval_request_id === item.id && given.approve));
}

function markdown(item, index, exchange) {
  if (!streams.has(exchange)) streams.set(exchange, []);
  const stream = (streams.get(exchange)[index] ??= new MarkdownStream());
  return memo(item, [], () => h("div", { class: `markdown ${item.type}` }, stream.nodes(textOf(item))));
}

function reasoning(item, time, body) {
  const took = time?.ended ? ` for ${duration((time.ended - time.started) / 1000)}` : "";
  const label = isOpen(item) ? h("span", { class: "pulse" }, "Thinking…") : `Thought${took}`;
  const content = body.children.length ? body : h("p", null, "The model does not show this reasoning.");
  return h("details", { class: "thought" }, h("summary", null, icon("spark"), label, icon("chevron")), content);
}

function listing(item, isWaiting) {
  const name = item.server_label;
  if (item.error) return notice("bad", h("strong", null, `${name} gave no tools. `), String(item.error));
  const text = isWaiting ? `Waiting for ${name}…` : `${name}: ${counted(item.tools?.length ?? 0, "tool")}`;
  return h("div", { class: "listing" }, icon(isWaiting ? "spinner" : "plug"), text);
}

function ending({ status, error }) {
  if (status === "failed") return notice("bad", error || "The answer failed.");
  if (status === "incomplete") return notice("busy", CUT_OFF.get(error) ?? "The answer is incomplete.");
  if (status === "interrupted") return notice("busy", "The connection ended before the answer did.");
  return status === "stopped" && notice("plain", "Stopped.");
}

function footer(exchange, next, chat) {
  if (approvalRequests(exchange).length && exchange.status === "completed") return null;
  const text = exchange.output.filter((item) => item.type === "message").map(textOf).join("\n\n");
  const tokens = exchange.usage?.output_tokens;
  const figures = [
    exchange.model,
    tokens > 0 && counted(tokens, "token"),
    exchange.seconds > 0 && duration(exchange.seconds),
    tokens > 0 && exchange.modelSeconds >= MIN_RATE_SECONDS && `${rate(tokens / exchange.modelSeconds)} tokens/s`,
  ];
  return h(
    "footer",
    null,
    text && copyButton("Copy answer", text),
    !next && iconButton("retry", "Retry", () => chat.retry()),
    figures.filter(Boolean).map((figure) => h("span", null, figure)),
  );
}
