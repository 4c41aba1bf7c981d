// The servers view: each MCP server's state, reason and tools.

import { byId, h, patch } from "../dom.js";
import { counted } from "../format.js";
import { codeBlock } from "../markdown/views.js";
import { preferences } from "../preferences.js";
import { badge, configAdvice, emptyState, icon, notice, problemNotices } from "../widgets.js";
import { isAlwaysAllowed, isOn, setAlwaysAllowed, setOn, TONES } from "./choices.js";

const EXAMPLE = `[mcp_servers.files]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-filesystem", "/path/to/project"]`;

export class ServersView {
  #servers;

  constructor(servers) {
    this.#servers = servers;
    for (const source of [servers, preferences]) source.addEventListener("change", () => this.#draw());
  }

  #reconnect(name) {
    this.#servers.act(`mcp/${encodeURIComponent(name)}/reconnect`, undefined, `${name} was not reconnected.`);
  }

  #draw() {
    const { value } = this.#servers;
    const cards = value?.servers.map((server) =>
      card(server, value.servers.length === 1, () => this.#reconnect(server.name)),
    );
    patch(
      byId("servers-content"),
      h("div", { class: "stack" }, problemNotices(this.#servers)),
      h("div", { class: "stack" }, cards?.length === 0 ? noServers() : cards),
    );
  }
}

function noServers() {
  return emptyState("plug", "No MCP servers yet", configAdvice("Add one"), codeBlock(EXAMPLE, "toml"));
}

function toggle(label, isChecked, set) {
  const props = { class: "switch", role: "switch", "aria-checked": String(isChecked) };
  return h("button", { ...props, onclick: () => set(!isChecked) }, h("span", { class: "toggle" }), label);
}

function card(server, isAlone, reconnect) {
  const { name, state, reason, transport, tools, drops, drop_reason: dropReason } = server;
  const header = h(
    "header",
    null,
    h("h2", null, name),
    badge(TONES[state], state),
    h("span", { class: "muted" }, transport),
    h("button", { class: "button", onclick: reconnect }, icon("retry"), "Reconnect"),
  );
  const choices = h(
    "div",
    { class: "choices" },
    toggle("Use in chats", isOn(name), (isWanted) => setOn(name, isWanted)),
    tools.length > 0 && tools.every((tool) => tool.needs_approval)
      ? h("span", { class: "switch muted" }, "The configuration has every call ask first.")
      : toggle("Always allow its calls", isAlwaysAllowed(name), (isSet) => setAlwaysAllowed(name, isSet)),
  );
  const names = h("span", { class: "tool-description" }, tools.map((tool) => tool.name).join(", "));
  const summary = h("summary", null, counted(tools.length, "tool"), icon("chevron"), names);
  return h(
    "section",
    { class: "card server", key: name, "aria-label": name },
    header,
    choices,
    reason && notice("bad", reason),
    drops > 0 &&
      notice(
        "busy",
        `It has gone down ${counted(drops, "time")}.`,
        dropReason !== reason && ` The last reason: ${dropReason}`,
      ),
    tools.length > 0 &&
      h("details", { open: isAlone }, summary, h("ul", { class: "tools" }, tools.map(toolRow))),
  );
}

function toolRow({ name, description, input_schema: schema, read_only: isReadOnly, needs_approval: asks }) {
  const marks = [isReadOnly && badge("plain", "read-only"), asks && badge("busy", "always asks")];
  const summary = h(
    "summary",
    null,
    h("span", { class: "tool-name" }, h("code", null, name), marks),
    h("span", { class: "tool-description" }, description),
  );
  return h(
    "li",
    { key: name },
    h("details", null, summary, codeBlock(JSON.stringify(schema, null, 2), "json")),
  );
}
