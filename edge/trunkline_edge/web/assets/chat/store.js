// Conversations in IndexedDB. The input and each output item are records of their own, so a large image is written once.

const TABLES = ["conversations", "exchanges", "items"];
// The index under which an exchange's input is kept among its items. Version 0.2.0 kept it in the exchange.
const INPUT = -1;

/** Another tab added to the conversation first, or deleted it. */
export class Outdated extends Error {}

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** The range of all keys that start with the conversation's id. An array sorts after any number. */
function within(id) {
  return IDBKeyRange.bound([id], [id, []]);
}

export class Store {
  #database;

  constructor() {
    const opening = indexedDB.open("trunkline", 1);
    opening.onupgradeneeded = () => {
      opening.result.createObjectStore("conversations", { keyPath: "id" });
      opening.result.createObjectStore("exchanges", { keyPath: ["id", "number"] });
      opening.result.createObjectStore("items", { keyPath: ["id", "number", "index"] });
    };
    this.#database = result(opening);
  }

  async #transact(mode, work) {
    const transaction = (await this.#database).transaction(TABLES, mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const tables = Object.fromEntries(TABLES.map((name) => [name, transaction.objectStore(name)]));
    return (await Promise.all([work(tables), committed]))[0];
  }

  /** Each conversation's `{id, title, updated, waits}`, newest first. `waits` is for an approval. */
  async list() {
    const all = await this.#transact("readonly", ({ conversations }) => result(conversations.getAll()));
    return all.sort((one, other) => other.updated - one.updated);
  }

  exchanges(id) {
    return this.#transact("readonly", async ({ exchanges, items }) => {
      const [heads, rows] = await Promise.all(
        [exchanges, items].map((all) => result(all.getAll(within(id)))),
      );
      const loaded = heads.map((head) => ({ ...head, output: [] }));
      for (const { number, index, item } of rows) {
        if (index === INPUT) loaded[number].input = item;
        else loaded[number].output[index] = item;
      }
      return loaded;
    });
  }

  /** Calls `visit` with each item of any conversation, and that one's id. Only one is in memory at a time. */
  visitItems(visit) {
    return this.#transact("readonly", async ({ exchanges, items }) => {
      for (const table of [exchanges, items]) {
        const walk = table.openCursor();
        for (let cursor = await result(walk); cursor; cursor = await result(walk)) {
          const { id, input = [], item = input } = cursor.value;
          for (const each of [item].flat()) visit(each, id);
          cursor.continue();
        }
      }
    });
  }

  /** Stores a new exchange. It fails if another tab has taken that place in the conversation. */
  begin({ input, output, ...head }, title) {
    return this.#transact("readwrite", async ({ conversations, exchanges, items }) => {
      if ((await result(exchanges.count(within(head.id)))) !== head.number) throw new Outdated();
      const known = await result(conversations.get(head.id));
      conversations.put({ id: head.id, title, ...known, updated: head.started, waits: false });
      exchanges.add(head);
      items.add({ id: head.id, number: head.number, index: INPUT, item: input });
    });
  }

  /** `changed` holds pairs of an output index and its item. */
  update(head, changed) {
    const { id, number } = head;
    return this.#transact("readwrite", ({ exchanges, items }) => {
      exchanges.put(head);
      for (const [index, item] of changed) items.put({ id, number, index, item });
      // Auto-commit waits for a later turn of the event loop, so a reload could lose the write.
      items.transaction.commit();
    });
  }

  /** Changes a conversation's entry in the list, unless it has been deleted. */
  amend(id, changes) {
    return this.#transact("readwrite", async ({ conversations }) => {
      const known = await result(conversations.get(id));
      if (known) conversations.put({ ...known, ...changes });
    });
  }

  delete(id) {
    return this.#transact("readwrite", ({ conversations, exchanges, items }) => {
      conversations.delete(id);
      exchanges.delete(within(id));
      items.delete(within(id));
    });
  }
}
