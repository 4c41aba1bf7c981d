// The user's actions in a conversation (ask, edit, retry, approve), and the request that each one makes.

import { preferences, SAMPLING } from "../preferences.js";
import { isOn, mcpTool, setAlwaysAllowed } from "../servers/choices.js";
import { approvalResponses, openApprovals } from "./approvals.js";
import { nameOf } from "./attachments.js";
import { branchTo, newestAfter, parentOf } from "./branches.js";
import { clientResults, mayHaveRunTools, replayed, sinceQuestion } from "./history.js";

const MAX_TITLE_LENGTH = 80;

/** Fires "change" when the user picks a message to edit, or a version to see. */
export class Chat extends EventTarget {
  /** The user's decisions by approval id. They are sent together, once every open request has one. */
  decisions = new Map();
  // The model that the user picked for each conversation's next exchange.
  #picked = new Map();
  // The number of the last exchange of the branch that the user turned to, by the same key.
  #turnedTo = new Map();
  #editing = null;

  constructor(conversations, models, servers) {
    super();
    this.conversations = conversations;
    this.models = models;
    this.servers = servers;
  }

  get modelNames() {
    return this.models.value?.models.map(({ slug }) => slug) ?? [];
  }

  /** A conversation keeps its model, even one that is down: another could be off the machine. */
  get model() {
    const last = this.exchanges.at(-1);
    return this.#picked.get(this.#nextPlace) || last?.model || preferences.get("model") || this.modelNames[0];
  }

  /** Chooses the model for this conversation and for new ones. */
  pickModel(name) {
    this.#picked.set(this.#nextPlace, name);
    preferences.set("model", name);
  }

  /** The model's entry in the catalog, with its context, modalities and reasoning efforts. */
  get modelFacts() {
    const { model } = this;
    return this.models.value?.models.find(({ slug }) => slug === model);
  }

  get efforts() {
    return this.modelFacts?.supported_reasoning_levels.map(({ effort }) => effort) ?? [];
  }

  /** The exchanges of the branch that is shown: the newest, unless the user turned to another. */
  get exchanges() {
    const all = this.conversations.current.exchanges;
    return branchTo(all, this.#turnedTo.get(this.#nextPlace) ?? all.length - 1);
  }

  showVersion(exchange) {
    this.#turnedTo.set(this.#nextPlace, newestAfter(this.conversations.current.exchanges, exchange));
    this.edit(null);
  }

  /** Makes the next message a new version of this exchange's. With null, it follows the last again. */
  edit(exchange) {
    this.#editing = exchange;
    this.dispatchEvent(new Event("change"));
  }

  get edited() {
    const { id, number } = this.#editing ?? {};
    return this.exchanges.find((exchange) => exchange.id === id && exchange.number === number);
  }

  /** Whether tools may have run since the message that is being edited. The model will not know of them. */
  get editHidesCalls() {
    const { edited, exchanges } = this;
    return Boolean(edited) && exchanges.slice(exchanges.indexOf(edited)).some(mayHaveRunTools);
  }

  /** Nothing is sent under a name that is not listed, because an upstream's pattern could match it. */
  get isModelServed() {
    return this.modelNames.includes(this.model);
  }

  /** Sends a message, and resolves to whether it was sent. Calls that still wait for approval are denied. */
  async ask(text, attachments) {
    const content = [...attachments, ...(text.trim() ? [{ type: "input_text", text }] : [])];
    const title = shortened(text.trim().replace(/\s+/g, " ") || nameOf(attachments[0]));
    const wasSent = await this.#send({ question: { type: "message", role: "user", content }, title });
    if (wasSent) this.edit(null);
    return wasSent;
  }

  /** `cuts` shortens tool results, for this request and all later ones. */
  retry(cuts) {
    return this.#send({ isRetry: true, cuts });
  }

  async decide(requests, isAllowed) {
    for (const request of requests) this.decisions.set(request.id, isAllowed);
    if (!this.undecided.length) await this.#send({ decisions: new Map(this.decisions) });
  }

  alwaysAllow(server) {
    setAlwaysAllowed(server, true);
    return this.decide(
      this.undecided.filter((request) => request.server_label === server && this.mayAlwaysAllow(request)),
      true,
    );
  }

  /** False for a tool that the server's configuration has ask every time. */
  mayAlwaysAllow({ server_label: label, name }) {
    const server = this.servers.value?.servers.find((each) => each.name === label);
    return !server?.tools.find((tool) => tool.name === name)?.needs_approval;
  }

  get undecided() {
    const requests = openApprovals(this.exchanges).map(({ request }) => request);
    return requests.filter((request) => !this.decisions.has(request.id));
  }

  get #nextPlace() {
    const { id, exchanges } = this.conversations.current;
    return `${id}/${exchanges.length}`;
  }

  async #send({ question, title, isRetry = false, cuts, decisions = new Map() }) {
    const { model, isModelServed, efforts } = this;
    const conversation = this.conversations.current;
    const number = conversation.exchanges.length;
    const edited = question && this.edited;
    const exchanges = edited ? branchTo(conversation.exchanges, parentOf(edited)) : this.exchanges;
    const mustAsk = edited ? this.editHidesCalls : isRetry && sinceQuestion(exchanges).some(mayHaveRunTools);
    const open = openApprovals(exchanges).map(({ request }) => request);
    // A decision is good for this one request.
    for (const { id } of open) this.decisions.delete(id);
    if (!this.servers.value) await this.servers.refresh();
    if (conversation.exchanges.length !== number || !isModelServed) return false;
    if (!preferences.get("model")) preferences.set("model", model);
    const answers = [...approvalResponses(exchanges, decisions), ...clientResults(exchanges.at(-1))];
    const input = answers.concat(question ?? []);
    const allowed = open.filter(({ id }) => decisions.get(id));
    const tools = this.#tools(allowed, mustAsk);
    const callsUnasked = tools.some((tool) => tool.require_approval === "never");
    const parent = exchanges.at(-1)?.number ?? -1;
    const fields = { parent, input, isRetry, cuts, model, callsUnasked, lacksTools: !this.servers.value };
    return this.conversations.begin(conversation, fields, title, {
      model,
      input: replayed([...exchanges, { ...fields, status: "running", output: [] }]),
      tools,
      ...settings(efforts),
      include: ["reasoning.encrypted_content"],
      prompt_cache_key: conversation.id,
      store: false,
      stream: true,
    });
  }

  /** The MCP servers to offer: those that are switched on, and those of the calls just `allowed`. */
  #tools(allowed, mustAsk) {
    const names = (this.servers.value?.servers ?? []).map((server) => server.name).filter(isOn);
    const offered = new Set([...names, ...allowed.map((request) => request.server_label)]);
    return [...offered].map((name) => mcpTool(name, mustAsk || !isOn(name)));
  }
}

/** Cuts between characters as a reader sees them, so that an emoji stays whole. */
function shortened(line) {
  if (line.length <= MAX_TITLE_LENGTH) return line;
  return `${line.slice(0, new Intl.Segmenter().segment(line).containing(MAX_TITLE_LENGTH - 1).index)}…`;
}

/** The request's fields for what the user has set. An effort goes only to a model that has it. */
function settings(efforts) {
  const effort = preferences.get("effort");
  const numbers = SAMPLING.filter((name) => preferences.get(name));
  return {
    instructions: preferences.get("instructions") || undefined,
    reasoning: efforts.includes(effort) ? { effort } : undefined,
    ...Object.fromEntries(numbers.map((name) => [name, Number(preferences.get(name))])),
  };
}
