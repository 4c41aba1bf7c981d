// Requests to the edge.

import { askForKey } from "./dialogs.js";
import { preferences } from "./preferences.js";

const READ_TIMEOUT_MS = 10_000;
export const UNREACHABLE = "Trunkline cannot be reached.";

/** The edge answered with an error status. */
export class ApiError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

/** Fetches from the edge. On a 401 it asks for the API key and retries, which is safe: nothing has run. */
export async function request(path, { body, signal, timeout, method = "GET" } = {}) {
  for (;;) {
    const key = preferences.get("key");
    const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
    const answer = await fetch(path, {
      method,
      headers,
      body: body && JSON.stringify(body),
      signal: timeout ? AbortSignal.timeout(timeout) : signal,
    });
    if (answer.ok) {
      if (key === preferences.get("key") && key && !preferences.get("key-worked"))
        preferences.set("key-worked", "yes");
      return answer;
    }
    const error = (await answer.json().catch(() => null))?.error;
    // An upstream's 401 is not about our key. Only the edge's own has this header.
    if (answer.status !== 401 || !answer.headers.has("www-authenticate")) {
      const message = error?.message ?? `The server answered with status ${answer.status}.`;
      throw new ApiError(message, error?.code);
    }
    if (key === preferences.get("key")) await askForKey();
  }
}

export function reasonOf(error) {
  return error instanceof ApiError ? error.message : UNREACHABLE;
}

/** The events of a streamed answer, one to a `data:` line. */
export async function* streamedEvents(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = read.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
  }
}

/** Polls a route's JSON. A failed fetch keeps the last `value`, sets `problem` and is tried again. */
export class Polled extends EventTarget {
  value = null;
  problem = "";
  /** Why the last action failed. If an outage was the cause, the next good fetch clears it. */
  refusal = "";
  #wasOutage = false;
  #path;
  #interval;
  #timer;
  #asked = 0;
  #answered = 0;

  /** `interval` gives the milliseconds to wait after a good answer. */
  constructor(path, interval) {
    super();
    this.#path = path;
    this.#interval = interval;
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
  }

  /** Posts to a route that changes the value, and resolves to whether that worked. */
  async act(path, body, failure, method = "POST") {
    this.refusal = "";
    const error = await request(path, { method, body }).then(
      () => null,
      (thrown) => thrown,
    );
    await this.refresh();
    if (error) this.refusal = `${failure} ${reasonOf(error)}`;
    this.#wasOutage = Boolean(this.problem) || !(error instanceof ApiError);
    this.dispatchEvent(new Event("change"));
    return !error;
  }

  async refresh() {
    clearTimeout(this.#timer);
    const number = ++this.#asked;
    const outcome = await request(this.#path, { timeout: READ_TIMEOUT_MS })
      .then(async (answer) => ({ value: await answer.json(), problem: "" }))
      .catch((error) => ({ problem: reasonOf(error) }));
    if (number < this.#answered) return;
    this.#answered = number;
    Object.assign(this, outcome);
    if (!this.problem && this.#wasOutage) this.refusal = "";
    if (number === this.#asked) {
      const wait = this.problem ? 1500 : this.#interval(this.value);
      this.#timer = setTimeout(() => document.hidden || this.refresh(), wait);
    }
    this.dispatchEvent(new Event("change"));
  }
}
