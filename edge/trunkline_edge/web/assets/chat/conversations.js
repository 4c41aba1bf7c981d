// The conversations that this tab shows or answers, kept in step with the store and with other tabs.

import { close } from "./answer.js";
import { Run } from "./run.js";
import { Outdated, Store } from "./store.js";

// How long the tab that runs an exchange has to say that it still does.
const ROLL_CALL_MS = 800;

export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** Fires "change"; and for its own exchanges, "began" with the conversation's id and "ended" with the exchange. */
export class Conversations extends EventTarget {
  list = [];
  /** The one on show: `{id, exchanges}`. */
  current = { id: newId(), exchanges: [] };
  problem = "";
  #store = new Store();
  #tabs = new BroadcastChannel("trunkline");
  #runs = new Map();
  // Loads and other tabs' news take turns, so that no news is lost under a load.
  #queue = Promise.resolve();
  #rollCall;

  constructor() {
    super();
    this.#tabs.onmessage = ({ data }) => this.#inTurn(() => this.#hear(data));
    this.#inTurn(() => this.#loadList());
  }

  /** Until its last answer has ended and is stored. */
  get isBusy() {
    return this.runsHere(this.current.id) || this.current.exchanges.at(-1)?.status === "running";
  }

  runsHere(id) {
    return this.#runs.has(id);
  }

  open(id) {
    return this.#inTurn(() => this.#load(id));
  }

  /** Adds an exchange and sends `body`. False, with nothing sent, if another tab got there first. */
  async begin(conversation, fields, title, body) {
    const { id, exchanges } = conversation;
    if (this.runsHere(id) || exchanges.at(-1)?.status === "running") return false;
    const start = { id, number: exchanges.length, started: Date.now(), status: "running" };
    const exchange = { ...start, ...fields, output: [], times: [] };
    const run = new Run(
      exchange,
      () => this.#changed(),
      (head, changed) => this.#save(head, changed),
    );
    exchanges.push(exchange);
    if (this.current.id === id) this.current = conversation;
    this.#runs.set(id, { conversation, run });
    this.problem = "";
    try {
      await this.#store.begin(exchange, title);
    } catch (error) {
      exchanges.pop();
      this.#runs.delete(id);
      this.#report(error);
      await this.open(this.current.id);
      return false;
    }
    this.#save({ ...start, ...fields, times: [] }, []);
    this.#listChanged();
    this.dispatchEvent(new CustomEvent("began", { detail: id }));
    run.send(body).then(() => this.#ended(exchange));
    return true;
  }

  #ended(exchange) {
    this.#runs.delete(exchange.id);
    // It may have saved once more after its conversation was deleted.
    this.#inTurn(async () => {
      const isKept = (await this.#store.list()).some(({ id }) => id === exchange.id);
      if (!isKept) await this.#store.delete(exchange.id);
    });
    this.#changed();
    this.dispatchEvent(new CustomEvent("ended", { detail: exchange }));
  }

  stop(id) {
    this.#runs.get(id)?.run.stop();
    this.#tabs.postMessage({ type: "stop", id });
  }

  async rename(id, title) {
    await this.#store.rename(id, title).catch((error) => this.#report(error));
    await this.#listChanged();
  }

  async delete(id) {
    this.stop(id);
    await this.#store.delete(id).catch((error) => this.#report(error));
    await this.#listChanged();
  }

  async #save(head, changed) {
    await this.#store.update(head, changed).catch((error) => this.#report(error));
    this.#tabs.postMessage({ type: "saved", id: head.id, head, changed });
  }

  #listChanged() {
    this.#tabs.postMessage({ type: "list" });
    return this.#inTurn(() => this.#loadList());
  }

  async #loadList() {
    const isListed = () => this.list.some(({ id }) => id === this.current.id);
    const wasListed = isListed();
    this.list = await this.#store.list();
    if (wasListed && !isListed()) this.current = { id: newId(), exchanges: [] };
  }

  async #load(id) {
    const running = () => this.#runs.get(id)?.conversation.exchanges;
    const stored = running() ?? (await this.#store.exchanges(id));
    const exchanges = running() ?? stored;
    for (const exchange of exchanges.slice(0, -1)) {
      if (exchange.status === "running") close(exchange, "interrupted");
    }
    this.current = { id, exchanges };
    this.#callRoll();
  }

  async #hear({ type, id, head, changed }) {
    if (type === "list") await this.#loadList();
    else if (type === "stop") this.#runs.get(id)?.run.stop();
    else if (type === "roll call" && this.runsHere(id)) this.#tabs.postMessage({ type: "here", id });
    else if (id !== this.current.id) return;
    else if (type === "here") this.#rollCall.isAnswered = true;
    else if (type === "saved") await this.#follow(head, changed);
  }

  async #follow(head, changed) {
    const exchange = this.current.exchanges[head.number];
    if (!exchange || (exchange.status !== "running" && head.status === "running")) return this.#load(head.id);
    const output = Object.assign([...exchange.output], Object.fromEntries(changed));
    Object.assign(exchange, head, { output });
  }

  /** An exchange that is stored as running may belong to a tab that was closed or reloaded. */
  #callRoll() {
    const { id, exchanges } = this.current;
    const rollCall = (this.#rollCall = { isAnswered: false });
    if (!this.isBusy || this.runsHere(id)) return;
    const exchange = exchanges.at(-1);
    this.#tabs.postMessage({ type: "roll call", id });
    const judge = () => {
      if (rollCall !== this.#rollCall) return;
      if (!rollCall.isAnswered && exchange.status === "running") close(exchange, "interrupted");
      this.#callRoll();
    };
    setTimeout(() => this.#inTurn(judge), ROLL_CALL_MS);
  }

  #inTurn(work) {
    this.#queue = this.#queue.then(work).then(
      () => this.#changed(),
      (error) => this.#report(error),
    );
    return this.#queue;
  }

  #report(error) {
    this.problem =
      error instanceof Outdated
        ? "Another tab changed this conversation first, so nothing was sent."
        : `The browser's storage failed: ${error?.message || error?.name}. Delete old chats if it is full.`;
    this.#changed();
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}
