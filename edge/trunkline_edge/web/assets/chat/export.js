// Saves the shown branch of a conversation as a Markdown file.

import { saveFile } from "../widgets.js";
import { attachmentsOf, nameOf } from "./attachments.js";
import { groupedAttempts, isQuestion, keptOutput, standingAttempt, textOf } from "./history.js";
import { resultText } from "./results.js";

export function saveAsMarkdown(title, exchanges) {
  const blocks = groupedAttempts(exchanges).flatMap((attempts) =>
    attempts.flatMap((attempt) => [
      ...attempt.input.filter(isQuestion).flatMap((item) => question(item, attempt.model)),
      ...keptOutput(attempt, attempt === standingAttempt(attempts)).flatMap(output),
    ]),
  );
  saveFile(`${title}.md`, `${[`# ${title}`, ...blocks].filter(Boolean).join("\n\n")}\n`);
}

function question(item, model) {
  const attached = attachmentsOf(item).map((part) => `Attached: ${nameOf(part)}`);
  return ["## You", textOf(item), ...attached, `## ${model}`];
}

function output(item) {
  if (item.type === "message") return textOf(item);
  if (item.type !== "mcp_call") return [];
  return [
    `Called ${item.server_label} / ${item.name}:`,
    fenced(item.arguments ?? ""),
    fenced(resultText(item)),
  ];
}

/** The fence is longer than any run of backticks in the text. */
function fenced(text) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}\n${text}\n${fence}`;
}
