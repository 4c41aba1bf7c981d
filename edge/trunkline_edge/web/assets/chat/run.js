// Sends one request to /v1/responses, and saves its answer while it streams.

import { ApiError, request, streamedEvents, UNREACHABLE } from "../api.js";
import { Answer, close } from "./answer.js";

const SAVE_MS = 250;

export class Run {
  #exchange;
  #onChange;
  #onSave;
  #abort = new AbortController();
  #saved = [];
  #timer = null;

  /** `onSave` gets the exchange without its input and output, and the output items that changed, by index. */
  constructor(exchange, onChange, onSave) {
    this.#exchange = exchange;
    this.#onChange = onChange;
    this.#onSave = onSave;
  }

  stop() {
    this.#abort.abort();
  }

  async send(body) {
    const exchange = this.#exchange;
    const { signal } = this.#abort;
    let [response, apiError] = [];
    try {
      response = await request("v1/responses", { method: "POST", body, signal });
      await this.#follow(response);
    } catch (error) {
      if (error instanceof ApiError) apiError = error;
    }
    if (apiError) close(exchange, "failed", apiError);
    else if (exchange.status === "running" && signal.aborted) close(exchange, "stopped");
    else if (exchange.status === "running")
      close(exchange, "interrupted", { message: response ? "" : UNREACHABLE });
    this.#abort.abort();
    await this.#save();
  }

  async #follow(response) {
    const answer = new Answer(this.#exchange);
    for await (const event of streamedEvents(response)) {
      answer.take(event);
      // Text is saved in batches. A tool call is saved at once, so that a reload cannot lose its record.
      if (event.item || event.type === "response.mcp_call_arguments.done") this.#save();
      else this.#timer ??= setTimeout(() => this.#save(), SAVE_MS);
      this.#onChange();
    }
  }

  #save() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const { input, output, ...head } = this.#exchange;
    const changed = [...output.entries()].filter(([index, item]) => item !== this.#saved[index]);
    this.#saved = output;
    return this.#onSave(structuredClone(head), changed);
  }
}
