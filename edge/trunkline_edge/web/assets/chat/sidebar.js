// The list of conversations.

import { askForTitle, confirmDeletion } from "../dialogs.js";
import { h } from "../dom.js";
import { icon, iconButton } from "../widgets.js";

const DAY_MS = 86_400_000;
const WAITS = "Waits for your approval";

function periodOf(updated) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - updated) / DAY_MS);
  return days <= 0 ? "Today" : days === 1 ? "Yesterday" : days < 7 ? "This week" : "Earlier";
}

export function conversationList(conversations, found, shownId) {
  if (!found.length)
    return h(
      "p",
      null,
      conversations.list.length ? "No chat matches." : "Your chats are kept in this browser.",
    );
  return [...Map.groupBy(found, ({ updated }) => periodOf(updated))].map(([period, entries]) => [
    h("h2", null, period),
    h(
      "ul",
      null,
      entries.map((entry) => row(entry, conversations, entry.id === shownId)),
    ),
  ]);
}

function row({ id, title, waits, excerpt }, conversations, isShown) {
  const rename = async () => {
    const given = await askForTitle(title);
    if (given) await conversations.amend(id, { title: given });
  };
  const remove = async () => (await confirmDeletion(title)) && conversations.delete(id);
  return h(
    "li",
    { key: id },
    conversations.runsHere(id) && icon("spinner"),
    waits && h("span", { class: "waits", role: "img", "aria-label": WAITS, title: WAITS }, icon("shield")),
    h(
      "a",
      { href: `#chat/${id}`, title, "aria-current": isShown && "page" },
      title,
      excerpt && h("small", null, excerpt),
    ),
    iconButton("pencil", `Rename ${title}`, rename),
    iconButton("trash", `Delete ${title}`, remove),
  );
}
