// The box that a message is written or edited in, with its attachments.

import { byId, h, memo, patch } from "../dom.js";
import { iconButton, notice } from "../widgets.js";
import { attachment, attachmentsOf, attachmentViews, isPicture } from "./attachments.js";
import { isQuestion, textOf } from "./history.js";

export class Composer {
  #chat;
  #onSent;
  #input = byId("message");
  // Which conversation, and which of its messages, the box was last filled for.
  #place;
  // Each draft's attachments. Only its text outlives a reload, since sessionStorage is small.
  #attached = new Map();
  #refusals = [];
  #filesBeingRead = 0;
  #isSending = false;

  constructor(chat, onSent) {
    this.#chat = chat;
    this.#onSent = onSent;
    this.#wireWriting();
    this.#wireAttaching();
  }

  #wireWriting() {
    const chat = this.#chat;
    const stop = () => chat.conversations.stop(chat.conversations.current.id);
    addEventListener("resize", () => this.#fitInput());
    this.#input.oninput = () => this.#keepDraft();
    this.#input.onkeydown = (event) => {
      // On a touch screen Enter is the only way to start a line.
      const sends = event.key === "Enter" && !event.shiftKey && !matchMedia("(pointer: coarse)").matches;
      if (event.isComposing) return;
      if (event.key === "Escape") chat.edited ? chat.edit(null) : stop();
      if (!sends) return;
      event.preventDefault();
      this.#send();
    };
    byId("send").onclick = () => this.#send();
    byId("stop").onclick = () => {
      stop();
      this.#input.focus();
    };
  }

  #wireAttaching() {
    const picker = byId("files");
    byId("attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.#attach([...picker.files]);
      picker.value = "";
    };
    this.#input.onpaste = (event) => {
      const { files, types } = event.clipboardData;
      // An office program copies text together with a picture of it.
      if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    // A file that is dropped anywhere would otherwise replace the page.
    for (const type of ["dragover", "dragleave", "drop"]) {
      addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        byId("composer").classList.toggle("drop-target", type === "dragover");
        if (type === "drop" && !byId("chat").hidden) this.#attach([...event.dataTransfer.files]);
      });
    }
  }

  async #attach(files) {
    const key = this.#draftKey;
    this.#refusals = [];
    this.#filesBeingRead += files.length;
    for (const file of files) {
      await attachment(file).then(
        (part) => this.#attached.set(key, [...(this.#attached.get(key) ?? []), part]),
        (error) => this.#refusals.push(`${file.name} was not attached: ${error.message}.`),
      );
      this.#filesBeingRead--;
    }
    this.draw();
    this.#input.focus();
  }

  get #draftKey() {
    const { id, exchanges } = this.#chat.conversations.current;
    const { edited } = this.#chat;
    return `draft.${exchanges.length ? id : "new"}${edited ? `/${edited.number}` : ""}`;
  }

  get #attachments() {
    return this.#attached.get(this.#draftKey) ?? [];
  }

  #keepDraft() {
    this.#fitInput();
    sessionStorage.setItem(this.#draftKey, this.#input.value);
  }

  #fitInput() {
    this.#input.style.height = "auto";
    if (this.#input.value) this.#input.style.height = `${this.#input.scrollHeight}px`;
    byId("send").disabled = !this.#canSend;
  }

  get #canSend() {
    const hasContent = Boolean(this.#input.value.trim() || this.#attachments.length);
    return hasContent && this.#chat.isModelServed && !this.#filesBeingRead;
  }

  async #send() {
    const [text, key, { edited }] = [this.#input.value, this.#draftKey, this.#chat];
    if (!this.#canSend || this.#chat.conversations.isBusy || this.#isSending) return;
    this.#isSending = true;
    const wasSent = await this.#chat.ask(text, this.#attachments).finally(() => (this.#isSending = false));
    if (!wasSent) return;
    sessionStorage.removeItem(key);
    this.#attached.delete(key);
    this.#refusals = [];
    if (!edited) {
      this.#input.value = this.#input.value.replace(text, "");
      this.#keepDraft();
    }
    this.draw();
    this.#onSent();
  }

  /** Fills the box with the message that is being edited, or else with the conversation's draft. */
  #fill() {
    const question = this.#chat.edited?.input.find(isQuestion);
    // What was typed while the page was loading is kept.
    const typed = this.#place ? "" : this.#input.value;
    const key = this.#draftKey;
    this.#input.value = typed || (sessionStorage.getItem(key) ?? (question ? textOf(question) : ""));
    this.#refusals = [];
    this.#fitInput();
    if (!question) return;
    if (!this.#attached.has(key)) this.#attached.set(key, attachmentsOf(question));
    this.#input.focus();
  }

  draw() {
    const { conversations, edited } = this.#chat;
    const place = `${conversations.current.id}/${edited?.number}`;
    if (place !== this.#place) this.#fill();
    this.#place = place;
    const parts = this.#attachments;
    const remove = (part) => {
      this.#attached.set(this.#draftKey, parts.toSpliced(parts.indexOf(part), 1));
      this.draw();
      this.#input.focus();
    };
    patch(byId("draft-notices"), this.#notices());
    patch(
      byId("attached"),
      memo(parts, [], () => attachmentViews(parts, remove)),
    );
    byId("stop").hidden = !conversations.isBusy;
    byId("send").hidden = conversations.isBusy;
    byId("send").disabled = !this.#canSend;
  }

  #notices() {
    const chat = this.#chat;
    const isBlind = chat.modelFacts?.input_modalities.includes("image") === false;
    const editing = () => {
      const calls = chat.editHidesCalls ? " No tool call is undone." : "";
      const cancel = iconButton("close", "Cancel the edit", () => chat.edit(null));
      return h(
        "div",
        { class: "editing" },
        `Editing. The earlier version is kept, with what followed.${calls}`,
        cancel,
      );
    };
    return [
      chat.edited && editing(),
      this.#refusals.map((text) => notice("bad", text)),
      isBlind && this.#attachments.some(isPicture) && notice("busy", `${chat.model} cannot see pictures.`),
    ];
  }
}
