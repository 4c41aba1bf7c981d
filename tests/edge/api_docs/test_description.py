import asyncio
import json
import logging
import re
from unittest import mock

import jsonschema
from fastapi.openapi.utils import get_openapi

from tests.edge.api_docs.fuzzing import fuzz
from tests.edge.client import error_of
from tests.edge.scripted_worker import MODEL
from trunkline_edge.api_docs.description import description
from trunkline_edge.api_docs.operations import EXAMPLE_MODEL, JSON
from trunkline_edge.app import create_app

DOCUMENT = json.loads(description())


def routes_of(document):
    return {(method, path): each for path, item in document["paths"].items() for method, each in item.items()}


def test_the_description_has_every_route_and_no_other():
    served = get_openapi(title="", version="", routes=create_app(mock.MagicMock()).routes)
    assert routes_of(DOCUMENT).keys() == routes_of(served).keys()


async def test_each_example_is_answered_as_described(edge):
    assert (await edge.http.get("/openapi.json")).json() == DOCUMENT
    posts = {path: each for (_, path), each in routes_of(DOCUMENT).items() if "requestBody" in each}
    assert {"/v1/responses", "/v1/chat/completions", "/v1/messages"} < posts.keys()
    for path, operation in posts.items():
        body = operation["requestBody"]["content"][JSON]
        jsonschema.validate(body["example"], body["schema"] | {"components": DOCUMENT["components"]})
        example = json.dumps(body["example"]).replace(f'"{EXAMPLE_MODEL}"', f'"{MODEL}"')
        answer = await edge.http.post(path, content=example)
        if path.startswith("/local-models/"):  # the body is read, but only `serve` loads and pulls models
            assert re.search("on their own|runs no models itself", error_of(answer, 400)["message"])
            continue
        assert answer.status_code == 200, answer.text
        jsonschema.validate(answer.json(), operation["responses"]["200"]["content"][JSON]["schema"])


async def test_the_routes_that_are_said_to_need_a_key_are_those_that_do(keyed_edge):
    for (method, path), operation in routes_of(DOCUMENT).items():
        answer = await keyed_edge.http.request(method, re.sub(r"{\w+}", "x", path))
        assert (answer.status_code == 401) == ("security" in operation), path
        assert str(answer.status_code) in operation["responses"], path


async def test_schemathesis_finds_no_crash_and_no_answer_that_is_not_described(edge, worker, caplog):
    options = ["--phases=fuzzing", "--max-examples=10", "--seed=1", "--no-shrink"]
    result = await asyncio.to_thread(fuzz, f"http://127.0.0.1:{edge.port}", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    errors = [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert [record for record in errors if not record.name.startswith("grpc")] == []
    assert len(worker.requests) > 3


async def test_an_item_that_a_summary_replaced_may_lack_its_role(edge):
    items = [{}, {"type": "compaction_trigger"}]
    summary = (await edge.respond(input=[{"role": "user", "content": "Hi."}, items[1]]))["output"]
    answer = await edge.http.post("/v1/responses/compact", json={"model": MODEL, "input": items + summary})
    assert answer.status_code == 200, answer.text
