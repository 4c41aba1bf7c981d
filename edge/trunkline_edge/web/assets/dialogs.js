// The modal dialogs. Their markup is in index.html.

import { byId } from "./dom.js";
import { preferences, SAMPLING } from "./preferences.js";

/** Opens a dialog, and resolves to whether the user confirmed. Concurrent callers share the answer. */
function show(dialog) {
  if (!dialog.open) {
    dialog.returnValue = "";
    dialog.showModal();
  }
  for (const button of dialog.querySelectorAll(".cancel")) button.onclick = () => dialog.close();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

export async function askForKey() {
  const dialog = byId("key-dialog");
  if (!dialog.open) {
    byId("key").value = "";
    byId("key-wrong").hidden = !preferences.get("key");
    // The server keeps no record of a revoked key, so only this browser can tell one from a typo.
    byId("key-wrong").textContent = preferences.get("key-worked")
      ? "The key that this browser used has been revoked or replaced."
      : "The server refused that key.";
  }
  if (!(await show(dialog))) return;
  preferences.set("key-worked", "");
  preferences.set("key", byId("key").value.trim());
}

export async function askForTitle(title) {
  byId("new-title").value = title;
  return (await show(byId("rename-dialog"))) ? byId("new-title").value.trim() : "";
}

export function confirmDeletion(title) {
  byId("doomed-title").textContent = title;
  return show(byId("delete-dialog"));
}

export async function editSettings() {
  const names = ["theme", "instructions", ...SAMPLING];
  for (const name of names) byId(name).value = preferences.get(name);
  byId("forget-key").hidden = !preferences.get("key");
  byId("forget-key").onclick = () => {
    preferences.set("key", "");
    location.reload();
  };
  if (!(await show(byId("settings-dialog")))) return;
  for (const name of names) preferences.set(name, byId(name).value);
}
