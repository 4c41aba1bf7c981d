// The user's choices, which all tabs share.

const PREFIX = "trunkline.";

export const preferences = new (class extends EventTarget {
  constructor() {
    super();
    addEventListener("storage", () => this.dispatchEvent(new Event("change")));
  }

  get(name) {
    return localStorage.getItem(PREFIX + name) ?? "";
  }

  set(name, value) {
    if (value) localStorage.setItem(PREFIX + name, value);
    else localStorage.removeItem(PREFIX + name);
    this.dispatchEvent(new Event("change"));
  }
})();
