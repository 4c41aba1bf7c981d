// The user's choices, which all tabs share.

const PREFIX = "trunkline.";
/** The numbers that Settings offers, by their names in a request. */
export const SAMPLING = ["temperature", "top_p", "top_k", "min_p", "seed", "max_output_tokens"];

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
