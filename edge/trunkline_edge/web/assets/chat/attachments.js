// A message's pictures and files, which are parts of its content with their data in them.

import { h } from "../dom.js";
import { size } from "../format.js";
import { icon, iconButton } from "../widgets.js";

// A worker's limit for one image.
const MAX_BYTES = 20_000_000;
const PICTURE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

export function attachmentsOf(question) {
  return question.content.filter((part) => part.type !== "input_text");
}

export function isPicture(part) {
  return part.type === "input_image";
}

export function nameOf(part) {
  return isPicture(part) ? "Picture" : part.filename;
}

/** Reads a file into a part. It refuses one that the model could not get, with a clause that says why. */
export async function attachment(file) {
  if (file.size > MAX_BYTES) throw new Error(`it is larger than ${size(MAX_BYTES)}`);
  if (!file.size) throw new Error("it is empty");
  const bytes = await file.arrayBuffer().catch(() => Promise.reject(new Error("it cannot be read")));
  if (PICTURE_TYPES.includes(file.type)) {
    await createImageBitmap(file).catch(() => Promise.reject(new Error("it is a damaged picture")));
    return { type: "input_image", image_url: await dataUrl(bytes, file.type) };
  }
  const isPdf = new TextDecoder().decode(bytes.slice(0, 1024)).includes("%PDF-");
  if (!isPdf && !isText(bytes)) throw new Error("it is not UTF-8 text, a PDF, or a PNG, JPEG, WebP or GIF");
  const url = await dataUrl(bytes, isPdf ? "application/pdf" : "text/plain");
  return { type: "input_file", filename: file.name, file_data: url };
}

/** A browser guesses a file's type from its name, and takes TypeScript for video. */
function isText(bytes) {
  try {
    return !new TextDecoder("utf-8", { fatal: true }).decode(bytes).includes("\0");
  } catch {
    return false;
  }
}

function dataUrl(bytes, type) {
  return new Promise((resolve) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result) });
    reader.readAsDataURL(new Blob([bytes], { type }));
  });
}

/** With `remove`, each has a button that calls it. */
export function attachmentViews(parts, remove) {
  return parts.map((part) => {
    const bytes = () => Math.floor(part.file_data.split(/[,=]/)[1].length * 0.75);
    const content = isPicture(part)
      ? h("img", { src: part.image_url, alt: "An attached picture" })
      : [icon("file"), h("span", null, part.filename), h("span", { class: "muted" }, size(bytes()))];
    const button = remove && iconButton("close", `Remove ${nameOf(part)}`, () => remove(part));
    return h("div", { class: "attachment" }, content, button);
  });
}
