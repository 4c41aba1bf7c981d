// Builds the next request's input from the exchanges of one branch of a conversation.
//
// An exchange is one request and its answer: `input` holds the items that it added, and `output` those that
// came back. Exchanges are only ever appended, so nothing can erase the record of a call.
// An exchange and the retries that follow it are the attempts at one answer.

import { cutsOf, withCut } from "./results.js";

const PROSE = ["message", "reasoning", "mcp_list_tools"];
const TOO_LONG = ["context_length_exceeded", "request_too_large"];
const OUTPUT_TYPES = { function_call: "function_call_output", custom_tool_call: "custom_tool_call_output" };
const HIDDEN_CALLS = {
  type: "message",
  role: "developer",
  content: "The connection broke here. Tool calls that are not shown may have run.",
};

export function isQuestion(item) {
  return item.role === "user";
}

export function isCall(item) {
  return !PROSE.includes(item.type);
}

export function isClientCall(item) {
  return Object.hasOwn(OUTPUT_TYPES, item.type);
}

export function hasOverflowed({ code }) {
  return TOO_LONG.includes(code);
}

export function isMessage(item) {
  return item.type === "message";
}

export function groupedAttempts(exchanges) {
  const groups = [];
  for (const exchange of exchanges) {
    if (exchange.isRetry && groups.length) groups.at(-1).push(exchange);
    else groups.push([exchange]);
  }
  return groups;
}

/** The attempt whose answer stands. A retry that fails or is stopped replaces no text. */
export function standingAttempt(attempts) {
  const hasText = ({ output }) => output.some(isMessage);
  const replaces = ({ status, output }) =>
    ["running", "completed"].includes(status) || (status === "incomplete" && hasText({ output }));
  return attempts.findLast(replaces) ?? attempts.find(hasText) ?? attempts.at(-1);
}

/** The output that counts. Another attempt replaces what came after the last call, and never a call. */
export function keptOutput({ output }, isStanding) {
  return isStanding ? output : output.slice(0, output.findLastIndex(isCall) + 1);
}

/** Whether a message of the user's was refused for its size, before the model wrote anything. */
export function wasTooLong(attempts) {
  const isServers = (item) => item.type === "mcp_list_tools" || item.approval_request_id;
  return (
    attempts[0].input.some(isQuestion) &&
    attempts.some(hasOverflowed) &&
    attempts.every(({ output }) => output.every(isServers))
  );
}

/** A message that was too long would fail every later request, so only its own retries send it. */
export function replayed(exchanges) {
  const cuts = cutsOf(exchanges);
  const items = groupedAttempts(exchanges).flatMap((attempts, index, all) => {
    const isAbandoned = index < all.length - 1 && wasTooLong(attempts);
    const standing = standingAttempt(attempts);
    return attempts.flatMap((attempt) => [
      ...attempt.input.filter((item) => !(isAbandoned && isQuestion(item))),
      ...keptOutput(attempt, attempt === standing),
      ...(mayHideCalls(attempt) ? [HIDDEN_CALLS] : []),
    ]);
  });
  return items.map((item) => (cuts.has(item.id) ? withCut(item, cuts.get(item.id)) : item));
}

/** The results for the exchange's calls of tools that the page does not have. */
export function clientResults(exchange) {
  return (exchange?.output.filter(isClientCall) ?? []).map((call) => ({
    type: OUTPUT_TYPES[call.type],
    call_id: call.call_id,
    output: "error: there is no such tool, so nothing ran.",
  }));
}

/** Whether the answer was lost on its way. An error with no code is a proxy's. */
function wasLost({ status, code }) {
  return status === "interrupted" || (status === "failed" && !code);
}

export function mayHideCalls(exchange) {
  return Boolean(exchange.callsUnasked) && wasLost(exchange);
}

export function mayHaveRunTools(exchange) {
  return exchange.status === "stopped" || wasLost(exchange) || exchange.output.some(isCall);
}

/** The exchanges since the user last wrote. */
export function sinceQuestion(exchanges) {
  return exchanges.slice(exchanges.findLastIndex((exchange) => exchange.input.some(isQuestion)));
}

export function textOf(item) {
  const joined = (parts, separator) => (parts ?? []).map((part) => part.text ?? part.refusal).join(separator);
  return joined(item.content, "") || joined(item.summary, "\n\n");
}

export function answerText({ output }) {
  return output.filter(isMessage).map(textOf).join("\n\n");
}
