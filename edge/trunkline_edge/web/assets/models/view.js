// The models view: each model's state, context and memory. The owner can load, unload and pull them.

import { Polled } from "../api.js";
import { byId, h, patch } from "../dom.js";
import { count, size } from "../format.js";
import { badge, emptyState, notice, problemNotices } from "../widgets.js";
import { pullCard } from "./pulls.js";

const TONES = { loaded: "good", unloaded: "plain", failed: "bad" };

export class ModelsView {
  #element = byId("models");
  #interval = () => (this.#element.hidden ? 60_000 : 1000);
  #local = new Polled("local-models", this.#interval);
  #pulls;
  #catalog;
  #onPick;
  #names;

  /** `catalog` polls `/v1/models`. `onPick` starts a chat with a model. */
  constructor(catalog, onPick) {
    this.#catalog = catalog;
    this.#onPick = onPick;
    for (const source of [this.#local, catalog]) source.addEventListener("change", () => this.#draw());
    this.#local.addEventListener("change", () => this.#keepCatalogInStep());
    byId("pull").onsubmit = async (event) => {
      event.preventDefault();
      const source = byId("pull-source").value.trim();
      if (await this.#pulls.act("local-models/pulls", { source }, "It was not pulled.")) event.target.reset();
    };
  }

  refresh() {
    for (const source of [this.#local, this.#catalog, this.#pulls]) source?.refresh();
  }

  /** The catalog is polled seldom, and a model that was just pulled can chat only once it is there. */
  #keepCatalogInStep() {
    const names = this.#local.value?.models.map(({ name }) => name).join("\n");
    if (names !== this.#names) this.#catalog.refresh();
    this.#names = names;
  }

  #draw() {
    if (this.#element.hidden) return;
    const { models = [], may_manage: mayManage } = this.#local.value ?? {};
    if (mayManage && !this.#pulls) this.#followPulls();
    const names = new Set(models.flatMap(({ name, aliases }) => [name, ...aliases]));
    const others = this.#catalog.value?.models.filter(({ slug }) => !names.has(slug)) ?? [];
    const forget = (source) =>
      this.#pulls.act("local-models/pulls/cancel", { source }, "It was not stopped.");
    // A pull may name a repository by its address, or without the quantization.
    const repos = models.filter(({ store }) => store).map(({ name }) => name.split(/[:@]/)[0]);
    const isServed = ({ source }) => names.has(source) || repos.some((repo) => source.includes(repo));
    const pulls = this.#pulls?.value?.pulls.map((pull) => pullCard(pull, isServed(pull), forget));
    byId("pull").hidden = !mayManage;
    patch(byId("models-problems"), problemNotices(this.#local, this.#pulls));
    patch(byId("pulls"), pulls);
    if (!this.#local.value) return;
    patch(
      byId("models-list"),
      models.map((model) => this.#localCard(model, mayManage)),
      others.map((entry) => this.#card(entry.slug, null, catalogFacts(entry))),
      !models.length && !others.length && emptyState("chip", "No model is served yet"),
    );
  }

  #followPulls() {
    this.#pulls = new Polled("local-models/pulls", this.#interval);
    this.#pulls.addEventListener("change", () => this.#draw());
    this.#pulls.refresh();
  }

  #localCard(model, mayManage) {
    const { name, state, failure } = model;
    const isOff = state === "unloaded" || state === "failed";
    const action = isOff ? "load" : "unload";
    const onclick = () =>
      this.#local.act(`local-models/${action}`, { model: name }, `${name} did not ${action}.`);
    const props = { key: action, class: "button", disabled: !isOff && state !== "loaded", onclick };
    const button = mayManage && model.on_demand && h("button", props, isOff ? "Load" : "Unload");
    return this.#card(name, badge(TONES[state] ?? "busy", state), localFacts(model), button, failure);
  }

  #card(name, mark, facts, button, failure) {
    const canChat = this.#catalog.value?.models.some(({ slug }) => slug === name);
    const chat = canChat && h("button", { class: "button quiet", onclick: () => this.#onPick(name) }, "Chat");
    const shown = Object.entries(facts).filter(([, value]) => value);
    return h(
      "section",
      { class: "card model", key: name, "aria-label": name },
      h("header", null, h("h2", null, name), mark, h("div", null, chat, button)),
      h(
        "dl",
        null,
        shown.map(([label, value]) => h("div", null, h("dt", null, label), h("dd", null, value))),
      ),
      failure && notice("bad", failure),
    );
  }
}

function localFacts({ context, engine, device, aliases, store, weight_bytes: weights, host_bytes: host }) {
  return {
    Context: context > 0 && `${count(context)} tokens`,
    Weights: weights > 0 && size(weights),
    "RAM when loaded": host > 0 && `about ${size(host)}`,
    "Runs on": engine && `${engine}, ${device}`,
    "Found in": store,
    Aliases: aliases.join(", "),
  };
}

/** For an upstream's model or a route, which has no state here. */
function catalogFacts({ context_window: context, description }) {
  return { Context: `${count(context)} tokens`, "Runs on": description };
}
