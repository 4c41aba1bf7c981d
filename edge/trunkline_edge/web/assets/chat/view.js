// The chat view: the transcript, and the box that a message is written in.

import { UNREACHABLE } from "../api.js";
import { byId, h, paced, patch } from "../dom.js";
import { count, percent } from "../format.js";
import { preferences } from "../preferences.js";
import { isAlwaysAllowed, isOn, setOn, TONES } from "../servers/choices.js";
import { announce, emptyState, icon, notice } from "../widgets.js";
import { approvalRequests } from "./approvals.js";
import { Composer } from "./composer.js";
import { answerText } from "./history.js";
import { transcript } from "./transcript.js";

const NEAR_END_PX = 48;
const ANNOUNCED_LENGTH = 600;

export class ChatView {
  #chat;
  #composer;
  #scroller = byId("scroller");
  #shownId;
  #followsEnd = true;

  constructor(chat) {
    this.#chat = chat;
    this.#composer = new Composer(chat, () => this.#scrollToEnd());
    const redraw = paced(() => this.#draw());
    for (const source of [chat, chat.conversations, chat.models, chat.servers, preferences]) {
      source.addEventListener("change", redraw);
    }
    chat.conversations.addEventListener("ended", ({ detail }) => this.#announce(detail));
    // A decision that sends nothing yet still changes its block, and takes its buttons away.
    byId("transcript").addEventListener("click", ({ target }) => {
      if (!target.closest(".choices button")) return;
      target.closest("details").querySelector("summary").focus({ preventScroll: true });
      redraw();
    });
    byId("model").onchange = ({ target }) => chat.pickModel(target.value);
    byId("effort").onchange = ({ target }) => preferences.set("effort", target.value);
    this.#wireScrolling();
  }

  #wireScrolling() {
    const scroller = this.#scroller;
    let lastTop = 0;
    scroller.onscroll = () => {
      const isNearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
      if (isNearEnd || scroller.scrollTop < lastTop) this.#followsEnd = isNearEnd;
      lastTop = scroller.scrollTop;
      byId("to-end").hidden = this.#followsEnd;
    };
    byId("to-end").onclick = () => this.#scrollToEnd();
    const keepEndInView = () => this.#followsEnd && this.#scrollToEnd();
    // An image has no height until it is decoded. Its event does not bubble.
    scroller.addEventListener("load", keepEndInView, true);
    document.addEventListener("formatted", keepEndInView);
    // A phone's keyboard, and a growing message, take room from the transcript.
    new ResizeObserver(keepEndInView).observe(scroller);
  }

  #scrollToEnd() {
    this.#followsEnd = byId("to-end").hidden = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #announce(exchange) {
    if (exchange.id !== this.#shownId || exchange.status !== "completed") return;
    const waiting = approvalRequests(exchange).map((request) => request.name);
    const answer = answerText(exchange);
    announce(
      waiting.length ? `Approval needed for ${waiting.join(", ")}.` : answer.slice(0, ANNOUNCED_LENGTH),
    );
  }

  #draw() {
    const chat = this.#chat;
    const { current } = chat.conversations;
    if (current.id !== this.#shownId) [this.#shownId, this.#followsEnd] = [current.id, true];
    byId("chat").classList.toggle("new", !current.exchanges.length);
    patch(byId("transcript"), current.exchanges.length ? transcript(chat) : welcome(chat));
    patch(byId("problems"), problems(chat));
    patch(byId("switches"), chat.servers.value?.servers.map(serverSwitch));
    patch(byId("context"), contextUse(chat));
    patch(byId("model"), modelOptions(chat));
    patch(byId("effort"), effortOptions(chat));
    byId("effort").hidden = !chat.efforts.length;
    this.#composer.draw();
    if (this.#followsEnd) this.#scrollToEnd();
  }
}

function welcome({ servers }) {
  const text = servers.value?.servers.length
    ? "Each tool call is shown, with its arguments and its result."
    : [h("a", { href: "#servers" }, "Add an MCP server"), " to give the model tools."];
  return emptyState("logo", "What shall we work on?", h("p", null, text));
}

function modelOptions({ model, modelNames, isModelServed }) {
  const option = (name, label) => h("option", { key: name, value: name, selected: name === model }, label);
  if (!model) return h("option", { key: "" }, "No model");
  const served = modelNames.map((name) => option(name, name));
  return [!isModelServed && option(model, `${model} (not served)`), served];
}

function effortOptions({ efforts }) {
  const chosen = efforts.includes(preferences.get("effort")) ? preferences.get("effort") : "";
  return ["", ...efforts].map((value) =>
    h("option", { key: value, value, selected: value === chosen }, value ? `Effort: ${value}` : "Effort"),
  );
}

/** How much of the context the last answer filled. The usage of several rounds is their sum, so says nothing. */
function contextUse({ exchanges, model, modelFacts }) {
  const last = exchanges.findLast(({ usage }) => usage);
  const beginsRound = (item) => item.type === "mcp_call" && !item.approval_request_id;
  if (!modelFacts || last?.model !== model || last.output.some(beginsRound)) return null;
  const [used, context] = [last.usage.total_tokens, modelFacts.context_window];
  return h(
    "span",
    { title: `${count(used)} of ${count(context)} tokens` },
    `${percent(used / context)} of context`,
  );
}

function problems({ conversations, models, servers, model, isModelServed }) {
  const absence = model
    ? `The model ${model} is not served now. Wait for it, or pick another to send the whole chat there.`
    : "No model is served yet.";
  const isAboutServers = servers.problem !== UNREACHABLE && servers.value?.servers.length !== 0;
  const subject = isAboutServers ? "The MCP servers cannot be listed. " : "";
  const fetching = models.problem || (servers.problem && subject + servers.problem);
  return [
    conversations.problem && notice("bad", conversations.problem),
    fetching && notice("busy", `${fetching} Trying again…`),
    !fetching && models.value && !isModelServed && notice("busy", absence),
  ];
}

function serverSwitch({ name, state, reason }) {
  const props = {
    key: name,
    class: "chip",
    role: "switch",
    "aria-checked": String(isOn(name)),
    "aria-label": name,
    title: `${reason || state}; ${isAlwaysAllowed(name) ? "always allowed" : "asks before each call"}`,
    onclick: () => setOn(name, !isOn(name)),
  };
  const stateMark = state !== "ready" && h("span", { class: `state ${TONES[state]}` }, state);
  return h(
    "button",
    props,
    h("span", { class: "toggle" }),
    name,
    isAlwaysAllowed(name) && icon("bolt"),
    stateMark,
  );
}
