// Shortens tool results that overflow the model's context. The stored result stays whole.
//
// An exchange's `cuts` gives, by a call's id, how many characters of its result are sent from then on.

const MAX_CUT_LENGTH = 8000;
// A shorter result is no longer than the note that would replace it.
const MIN_LENGTH = 100;

export function cutsOf(exchanges) {
  return new Map(exchanges.flatMap(({ cuts }) => Object.entries(cuts ?? {})));
}

export function errorText(error) {
  const detail = error.content ?? error.message ?? error;
  return typeof detail === "string" ? detail : JSON.stringify(detail, null, 2);
}

export function resultText(call) {
  return call.error ? errorText(call.error) : (call.output ?? "");
}

/** The call as the model gets it: with `length` characters of its result, a note and no images. */
export function withCut(call, length) {
  const { images, ...rest } = call;
  const note = `[The user ${length ? "cut" : "removed"} this result, because it did not fit in the context.]`;
  const text = `${resultText(call).slice(0, length).toWellFormed()}\n${note}`.trimStart();
  if (call.error) return { ...rest, error: { type: call.error.type, content: text } };
  return { ...rest, output: text };
}

/** The largest result that is still sent, with its `length` and a `shorter` one to cut it to. */
export function largestResult(exchanges) {
  const cuts = cutsOf(exchanges);
  const results = exchanges
    .flatMap(({ output }) => output.filter((item) => item.type === "mcp_call"))
    .map((call) => {
      const length = Math.min(resultText(call).length, cuts.get(call.id) ?? Infinity);
      const images = cuts.has(call.id) ? [] : (call.images ?? []);
      const size = images.reduce((sum, url) => sum + url.length, length);
      const shorter = length > MIN_LENGTH ? Math.min(Math.floor(length / 4), MAX_CUT_LENGTH) : 0;
      return { call, length, images: images.length, size, shorter };
    });
  return results.filter(({ size }) => size > MIN_LENGTH).sort((one, other) => other.size - one.size)[0];
}
