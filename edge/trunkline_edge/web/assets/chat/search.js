// Finds conversations by words of their titles and messages, whatever their case and accents.

const SHOWN_BEFORE = 12;
const SHOWN_LENGTH = 80;

function folded(text) {
  return text
    .normalize("NFD")
    .replace(/\p{Diacritic}(?<=\p{M})/gu, "")
    .normalize()
    .toLowerCase();
}

export class Search {
  /** Each conversation's messages, as `{text, folded}`. They are read only once the user searches. */
  texts = new Map();
  #conversations;
  #onRead;
  #readFor;

  constructor(conversations, onRead) {
    this.#conversations = conversations;
    this.#onRead = onRead;
  }

  /** The entries that hold every word. One whose title lacks a word gets an `excerpt` that shows it. */
  find(query) {
    const words = folded(query).split(/\s+/).filter(Boolean);
    const { list } = this.#conversations;
    if (words.length && this.#readFor !== list) this.#read(list);
    return list.flatMap((entry) => {
      const wanted = words.filter((word) => !folded(entry.title).includes(word));
      if (!wanted.length) return entry;
      const messages = this.texts.get(entry.id);
      if (!wanted.every((word) => messages?.folded.includes(word))) return [];
      return { ...entry, excerpt: excerpt(messages.text, wanted[0]) };
    });
  }

  async #read(list) {
    this.#readFor = list;
    const texts = [...(await this.#conversations.texts())];
    this.texts = new Map(texts.map(([id, text]) => [id, { text, folded: folded(text) }]));
    this.#onRead();
  }
}

function excerpt(text, word) {
  const line = text.split("\n").find((each) => folded(each).includes(word));
  const start = Math.max(0, folded(line).indexOf(word) - SHOWN_BEFORE);
  return (start ? "…" : "") + line.slice(start, start + SHOWN_LENGTH).replace(/\p{Cs}/gu, "");
}
