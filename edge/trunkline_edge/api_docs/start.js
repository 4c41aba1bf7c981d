// Starts Swagger UI. The examples name a model that is served, as soon as the list can be read.

const PLACEHOLDER = '"MODEL"';
const spec = await (await fetch("openapi.json")).json();
// A proxy may serve the edge under a path.
spec.servers = [{ url: new URL(".", location).href.slice(0, -1) }];

/** Gives a function that puts a served model's name into JSON text, or nothing if the key shows no model. */
async function modelNamer(key) {
  const answer = await fetch("v1/models", { headers: key ? { "x-api-key": key } : {} });
  const model = answer.ok && (await answer.json()).data[0]?.id;
  return model && ((text) => text.replaceAll(PLACEHOLDER, () => JSON.stringify(model)));
}

/** An operation that has been opened has a body of its own, which no longer follows its example. */
async function nameModel(key, { specActions, oas3Actions, oas3Selectors }) {
  const named = await modelNamer(key);
  if (!named) return;
  for (const path of Object.keys(spec.paths)) {
    const body = oas3Selectors.requestBodyValue(path, "post");
    if (body) oas3Actions.setRequestBodyValue({ value: named(body), pathMethod: [path, "post"] });
  }
  specActions.updateSpec(named(JSON.stringify(spec)));
}

const afterAuthorizing = (authorize, system) => (schemes) => {
  authorize(schemes);
  nameModel(Object.values(schemes)[0].value, system);
};

// The web page remembers its key there.
const pageKey = localStorage.getItem("trunkline.key");
const named = await modelNamer(pageKey);
const ui = SwaggerUIBundle({
  dom_id: "#docs",
  spec: named ? JSON.parse(named(JSON.stringify(spec))) : spec,
  validatorUrl: null,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  onComplete: () => named && pageKey && ui.preauthorizeApiKey("bearer", pageKey),
  plugins: [() => ({ statePlugins: { auth: { wrapActions: { authorize: afterAuthorizing } } } })],
});
