// Builds an exchange from its stream. An item that changes is replaced, so identity shows what is new.

const ENDINGS = ["response.completed", "response.incomplete", "response.failed"];
// Where each kind of delta goes: the item's list, the event's index into it, and the part's type.
const TEXT_DELTAS = new Map([
  ["response.output_text.delta", ["content", "content_index", "output_text"]],
  ["response.reasoning_text.delta", ["content", "content_index", "reasoning_text"]],
  ["response.reasoning_summary_text.delta", ["summary", "summary_index", "summary_text"]],
]);
const ARGUMENT_DELTAS = ["response.mcp_call_arguments.delta", "response.function_call_arguments.delta"];

export function isOpen(item) {
  return item.status === "in_progress" || item.status === "calling";
}

/** Ends an exchange. Items that were still open stay in it, as incomplete. */
export function close(exchange, status, { message: error = "", code = "" } = {}) {
  const output = exchange.output.map((item) => (isOpen(item) ? { ...item, status: "incomplete" } : item));
  Object.assign(exchange, { status, error, code, output });
}

export class Answer {
  #exchange;
  #last = Date.now();
  #modelMs = 0;
  #hasOutput = false;

  constructor(exchange) {
    this.#exchange = exchange;
  }

  take(event) {
    const exchange = this.#exchange;
    this.#keepTime(event);
    if (ENDINGS.includes(event.type)) return this.#end(event.response);
    if (event.type === "error") return close(exchange, "failed", event);
    const index = event.output_index;
    const item = changed(exchange.output[index], event);
    if (!item) return;
    exchange.output = Object.assign([...exchange.output], { [index]: item });
    const time = { started: Date.now(), ...exchange.times[index] };
    if (event.type === "response.output_item.done") time.ended = Date.now();
    exchange.times[index] = time;
  }

  /** Adds up the model's generation time, without the waits for tools and the time to first token. */
  #keepTime(event) {
    const { output, times } = this.#exchange;
    const isWaiting = output.some((item, index) => item.type.startsWith("mcp_") && !times[index].ended);
    if (!isWaiting) this.#modelMs += Date.now() - this.#last;
    this.#last = Date.now();
    if (this.#hasOutput || !event.item || event.item.type === "mcp_list_tools") return;
    this.#hasOutput = true;
    if (!["message", "reasoning"].includes(event.item.type)) return;
    this.#modelMs = 0;
    this.#exchange.firstTokenSeconds = (Date.now() - this.#exchange.started) / 1000;
  }

  #end({ status, usage, error, incomplete_details: details }) {
    const exchange = this.#exchange;
    exchange.usage = usage;
    exchange.seconds = (Date.now() - exchange.started) / 1000;
    exchange.modelSeconds = this.#modelMs / 1000;
    close(exchange, status, error ?? { message: details?.reason });
  }
}

function changed(item, event) {
  if (event.item) return event.item;
  if (!item) return null;
  if (ARGUMENT_DELTAS.includes(event.type))
    return { ...item, arguments: (item.arguments ?? "") + event.delta };
  if (event.type === "response.mcp_call_arguments.done") return { ...item, arguments: event.arguments };
  if (!TEXT_DELTAS.has(event.type)) return null;
  const [list, indexName, type] = TEXT_DELTAS.get(event.type);
  const parts = [...(item[list] ?? [])];
  parts[event[indexName]] = { type, text: (parts[event[indexName]]?.text ?? "") + event.delta };
  return { ...item, [list]: parts };
}
