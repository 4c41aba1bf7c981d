// This tab's conversations, synchronized with IndexedDB and with other tabs.

import { close } from "./answer.js";
import { openApprovals } from "./approvals.js";
import { branchTo } from "./branches.js";
import { isMessage, textOf } from "./history.js";
import { Run } from "./run.js";
import { Outdated, Store } from "./store.js";

// The tab that streams an exchange must answer a ping within this time, or it counts as closed.
const PING_TIMEOUT_MS = 800;

export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** Fires "change". For this tab's exchanges it fires "began" (with the conversation's id) and "ended". */
export class Conversations extends EventTarget {
  list = [];
  /** The conversation that is shown: `{id, exchanges}`. */
  current = { id: newId(), exchanges: [] };
  problem = "";
  #store = new Store();
  #tabs = new BroadcastChannel("trunkline");
  #runs = new Map();
  // Loads and other tabs' messages run one at a time, so that a load cannot overwrite a newer message.
  #queue = Promise.resolve();
  #ping;

  constructor() {
    super();
    this.#tabs.onmessage = ({ data }) => this.#enqueue(() => this.#receive(data));
    this.#enqueue(() => this.#loadList());
  }

  /** True until the current conversation's last answer has ended and is stored. */
  get isBusy() {
    return this.runsHere(this.current.id) || this.current.exchanges.at(-1)?.status === "running";
  }

  runsHere(id) {
    return this.#runs.has(id);
  }

  open(id) {
    return this.#enqueue(() => this.#load(id));
  }

  /** Adds an exchange and sends `body`. Returns false, and sends nothing, if another tab was first. */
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
    const { input, output, ...head } = exchange;
    this.#save(head, []);
    this.#listChanged();
    this.dispatchEvent(new CustomEvent("began", { detail: id }));
    run.send(body).then(() => this.#ended(exchange, exchanges));
    return true;
  }

  async #ended(exchange, exchanges) {
    await this.amend(exchange.id, { waits: openApprovals(branchTo(exchanges, exchange.number)).length > 0 });
    this.#runs.delete(exchange.id);
    // The run may have saved once more after its conversation was deleted.
    this.#enqueue(async () => {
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

  /** The text of each conversation's messages, by its id. */
  async texts() {
    const texts = new Map();
    const add = (item, id) => isMessage(item) && texts.set(id, `${texts.get(id) ?? ""}${textOf(item)}\n`);
    await this.#store.visitItems(add).catch((error) => this.#report(error));
    return texts;
  }

  async amend(id, changes) {
    await this.#store.amend(id, changes).catch((error) => this.#report(error));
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
    return this.#enqueue(() => this.#loadList());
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
    this.#pingOwner();
  }

  async #receive({ type, id, head, changed }) {
    if (type === "list") await this.#loadList();
    else if (type === "stop") this.#runs.get(id)?.run.stop();
    else if (type === "roll call" && this.runsHere(id)) this.#tabs.postMessage({ type: "here", id });
    else if (id !== this.current.id) return;
    else if (type === "here") this.#ping.isAnswered = true;
    else if (type === "saved") await this.#follow(head, changed);
  }

  async #follow(head, changed) {
    const exchange = this.current.exchanges[head.number];
    if (!exchange || (exchange.status !== "running" && head.status === "running")) return this.#load(head.id);
    const output = Object.assign([...exchange.output], Object.fromEntries(changed));
    Object.assign(exchange, head, { output });
  }

  /** Pings the tab that streams the last exchange. If none answers, marks the exchange as interrupted. */
  #pingOwner() {
    const { id, exchanges } = this.current;
    const ping = (this.#ping = { isAnswered: false });
    if (!this.isBusy || this.runsHere(id)) return;
    const exchange = exchanges.at(-1);
    this.#tabs.postMessage({ type: "roll call", id });
    const judge = () => {
      if (ping !== this.#ping) return;
      if (!ping.isAnswered && exchange.status === "running") close(exchange, "interrupted");
      this.#pingOwner();
    };
    setTimeout(() => this.#enqueue(judge), PING_TIMEOUT_MS);
  }

  #enqueue(work) {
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
