// Markdown that grows. Blocks that more text cannot change are read once.

import { readBlocks } from "./blocks.js";

export class MarkdownStream {
  #settledText = "";
  #settledNodes = [];

  /** The nodes for all of `text`. Those of settled blocks are the same objects each time. */
  nodes(text) {
    if (!text.startsWith(this.#settledText)) [this.#settledText, this.#settledNodes] = ["", []];
    const rawLines = text.slice(this.#settledText.length).split("\n");
    const blocks = readBlocks(rawLines.map((line) => (line.endsWith("\r") ? line.slice(0, -1) : line)));
    const nodes = this.#settledNodes.concat(blocks.map((block) => block.node));
    // Two whole lines decide that a block starts, and so that those before it have ended.
    const open = blocks.findLastIndex((block) => block.start + 2 < rawLines.length);
    if (open > 0) {
      this.#settledNodes = nodes.slice(0, this.#settledNodes.length + open);
      this.#settledText += `${rawLines.slice(0, blocks[open].start).join("\n")}\n`;
    }
    return nodes;
  }
}
