// Builds the page's parts, and shows the view that the address names, such as #chat/ID or #monitor.

import { Polled } from "./api.js";
import { Chat } from "./chat/chat.js";
import { Conversations, newId } from "./chat/conversations.js";
import { saveAsMarkdown } from "./chat/export.js";
import { Search } from "./chat/search.js";
import { conversationList } from "./chat/sidebar.js";
import { ChatView } from "./chat/view.js";
import { editSettings } from "./dialogs.js";
import { byId, memo, paced, patch } from "./dom.js";
import { ModelsView } from "./models/view.js";
import { CaptureView } from "./monitor/capture.js";
import { UsageView } from "./monitor/usage.js";
import { MonitorView } from "./monitor/view.js";
import { preferences } from "./preferences.js";
import { ServersView } from "./servers/view.js";

const TITLES = {
  chat: "New chat",
  models: "Models",
  servers: "Servers",
  monitor: "Monitor",
  usage: "Usage",
  capture: "Capture",
};
const narrow = matchMedia("(max-width: 800px)");

const conversations = new Conversations();
const models = new Polled("v1/models", () => (chat.isModelServed ? 15_000 : 1500));
const servers = new Polled("mcp", (value) =>
  value.servers.some(({ state }) => state !== "ready") ? 1000 : 4000,
);
const monitor = new MonitorView();
const usage = new UsageView();
const capture = new CaptureView();
const chat = new Chat(conversations, models, servers);
const search = new Search(conversations, drawFrame);
const modelsView = new ModelsView(models, (name) => {
  preferences.set("model", name);
  location.hash = "chat";
});
new ChatView(chat);
new ServersView(servers);

function address() {
  const [view, id] = location.hash.slice(1).split("/");
  return { view: Object.hasOwn(TITLES, view) ? view : "chat", id };
}

function showSidebar(isShown) {
  document.body.classList.toggle("no-sidebar", !isShown);
  byId("sidebar").inert = !isShown;
  byId("main").inert = isShown && narrow.matches;
  byId("open-sidebar").ariaExpanded = isShown;
}

function drawFrame() {
  const { view } = address();
  const { list, current } = conversations;
  const entry = list.find(({ id }) => id === current.id);
  const title = (view === "chat" && entry?.title) || TITLES[view];
  patch(byId("title"), title);
  if (document.title !== `${title} · Trunkline`) document.title = `${title} · Trunkline`;
  byId("to-chat").hash = entry ? `chat/${entry.id}` : "chat";
  byId("export").hidden = view !== "chat" || !entry;
  byId("export").onclick = () => saveAsMarkdown(title, chat.exchanges);
  const query = byId("search").value;
  const shownId = view === "chat" && current.id;
  const running = list.filter(({ id }) => conversations.runsHere(id)).length;
  const build = () => conversationList(conversations, search.find(query), shownId);
  patch(byId("conversations"), memo(list, [query, search.texts, shownId, running], build));
}

async function route() {
  const { view, id } = address();
  for (const name of Object.keys(TITLES)) {
    byId(name).hidden = name !== view;
    byId(`to-${name}`).ariaCurrent = name === view ? "page" : null;
  }
  if (narrow.matches) showSidebar(false);
  if (view === "monitor") monitor.refresh();
  if (view === "usage") usage.refresh();
  if (view === "capture") capture.refresh();
  if (view === "models") modelsView.refresh();
  if (view === "servers") servers.refresh();
  if (view === "chat") await conversations.open(id || newId());
  if (view === "chat" && !narrow.matches) byId("message").focus();
  drawFrame();
}

function wireFrame() {
  const toggleSidebar = (isShown) => {
    showSidebar(isShown);
    byId(isShown ? "close-sidebar" : "open-sidebar").focus();
  };
  byId("open-sidebar").onclick = () => toggleSidebar(true);
  byId("close-sidebar").onclick = byId("scrim").onclick = () => toggleSidebar(false);
  byId("sidebar").onkeydown = ({ key }) => void (key === "Escape" && narrow.matches && toggleSidebar(false));
  byId("sidebar").onclick = ({ target }) =>
    void (narrow.matches && target.closest("a") && showSidebar(false));
  narrow.onchange = () => showSidebar(!narrow.matches);
  byId("search").oninput = drawFrame;
  addEventListener("keydown", (event) => {
    if (event.key !== "k" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    showSidebar(true);
    byId("search").select();
  });
  byId("settings").onclick = editSettings;
  byId("flip-theme").onclick = () => {
    const isDark = preferences.get("theme")
      ? preferences.get("theme") === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    preferences.set("theme", isDark ? "light" : "dark");
  };
  preferences.addEventListener(
    "change",
    () => (document.documentElement.dataset.theme = preferences.get("theme")),
  );
}

/** The second click of a double click lands on whatever took the button's place, such as Stop or Allow. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button:is(.button, .round)")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreSecondClick, true);
wireFrame();
showSidebar(!narrow.matches);
conversations.addEventListener("change", paced(drawFrame));
// A new conversation gets its address with its first message.
conversations.addEventListener("began", ({ detail: id }) => {
  if (address().view === "chat" && id === conversations.current.id)
    history.replaceState(null, "", `#chat/${id}`);
});
addEventListener("hashchange", route);
route();
for (const source of [models, servers, monitor]) source.refresh();
