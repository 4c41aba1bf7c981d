// Turns the monitor's answers into points, `[time, value]`, for one model.
// `samples` are the workers' totals as they were fetched, oldest first; `requests` are finished or running.

/** Splits a worker's label, "MODEL on PLACE". An upstream's name has no model in it. */
export function splitLabel(label) {
  const at = label.lastIndexOf(" on ");
  return at < 0 ? { model: "", place: label } : { model: label.slice(0, at), place: label.slice(at + 4) };
}

/** A request's own tokens per second after its first token, or null if it wrote too little to tell. */
export function speedOf(request) {
  return request.decode_seconds > 0 ? request.decoded_tokens / request.decode_seconds : null;
}

/** Makes a measure with a point for each request that `valueOf` has a value for, at the request's end. */
function perRequest(valueOf) {
  return ({ requests, to }, model) =>
    requests
      .filter((request) => request.model === model && valueOf(request) !== null)
      .map((request) => [Math.min(request.started + (request.seconds ?? Infinity), to), valueOf(request)])
      .sort(([one], [other]) => one - other);
}

export const tokensPerSecond = perRequest(speedOf);
export const firstTokenSeconds = perRequest((request) => request.first_token_seconds);
export const cacheHits = perRequest((request) =>
  request.input_tokens && !request.is_estimate ? request.cached_tokens / request.input_tokens : null,
);

/** Accepted over drafted tokens between two samples. A total that fell means a restart, which is skipped. */
export function draftAcceptance({ samples }, model) {
  return samples.slice(1).flatMap(({ now, workers }, index) => {
    const before = samples[index].workers;
    const labels = Object.keys(workers).filter(
      (label) =>
        splitLabel(label).model === model && workers[label].drafted_tokens > before[label]?.drafted_tokens,
    );
    const grown = (name) =>
      labels.reduce((sum, label) => sum + workers[label][name] - before[label][name], 0);
    return labels.length ? [[now, grown("accepted_tokens") / grown("drafted_tokens")]] : [];
  });
}
