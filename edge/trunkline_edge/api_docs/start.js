// Starts Swagger UI. The examples name a model that is served, as soon as the list can be read.

const spec = await (await fetch("openapi.json")).json();
// A proxy may serve the edge under a path.
spec.servers = [{ url: new URL(".", location).href.slice(0, -1) }];

async function nameModel(key) {
  const answer = await fetch("v1/models", { headers: key ? { "x-api-key": key } : {} });
  const model = answer.ok && (await answer.json()).data[0]?.id;
  if (!model) return false;
  for (const operation of Object.values(spec.paths).flatMap(Object.values)) {
    const example = operation.requestBody?.content["application/json"].example;
    if (example?.model) example.model = model;
  }
  return true;
}

const afterAuthorizing = (authorize, system) => (schemes) => {
  authorize(schemes);
  nameModel(Object.values(schemes)[0].value).then(
    (isNamed) => isNamed && system.specActions.updateSpec(JSON.stringify(spec)),
  );
};

await nameModel();
SwaggerUIBundle({
  dom_id: "#docs",
  spec,
  validatorUrl: null,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  plugins: [() => ({ statePlugins: { auth: { wrapActions: { authorize: afterAuthorizing } } } })],
});
