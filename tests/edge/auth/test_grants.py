import asyncio
import contextlib
import threading
from types import SimpleNamespace

from tests.edge.apis.responses.test_websocket import ask
from tests.edge.auth.test_access import socket_of
from tests.edge.client import DEADLINE, error_of
from tests.edge.scripted_worker import MODEL
from tests.edge.turn.server_tools.requests import QUESTION
from trunkline_edge.auth import caller
from trunkline_inference.server.tenant_quotas import TenantQuotas
from trunkline_protos.conversation_pb2 import Conversation
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.errors import Overloaded

ROUTES = [
    *("/v1/responses", "/v1/responses/input_tokens", "/v1/responses/compact"),
    *("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"),
]


async def statuses(edge, headers, **fields):
    """What every way to a model answers."""
    request = {"model": MODEL, "input": "Hi.", "messages": [QUESTION]} | fields
    found = {(await edge.http.post(route, json=request, headers=headers)).status_code for route in ROUTES}
    async with socket_of(edge, headers) as socket:
        status = (await ask(socket, **fields))["status"]
    return found | {200 if status == "completed" else status}


async def test_a_key_reaches_only_its_models_under_any_name(edge, key, worker):
    small, large = key("small", models=(f"{MODEL}*",)), key("large", models=("large",))
    for model in ("large", f"{MODEL}-too", "unknown", ""):
        assert await statuses(edge, small, model=model) == {403}
    assert not worker.requests
    assert await statuses(edge, small) == await statuses(edge, large, model=f"{MODEL}-too") == {200}
    for headers, names in ((small, [MODEL]), (large, ["large", f"{MODEL}-too"])):
        listed = (await edge.http.get("/v1/models", headers=headers)).json()
        assert [each["id"] for each in listed["data"]] == [each["slug"] for each in listed["models"]] == names
        local = (await edge.http.get("/local-models", headers=headers)).json()["models"]
        assert [each["name"] for each in local] == names[:1]


async def test_only_the_owner_may_load_unload_or_pull(edge, key):
    headers = key("unlimited")
    answers = [await edge.http.get("/local-models/pulls", headers=headers)]
    for route in ("load", "unload", "pulls", "pulls/cancel"):
        answers.append(await edge.http.post(f"/local-models/{route}", json={"model": MODEL}, headers=headers))
    assert all("Only the owner" in error_of(answer, 403)["message"] for answer in answers)


async def test_an_error_names_only_the_models_that_the_key_may_use(edge, key):
    headers = key("small", models=(f"{MODEL}*",))
    request = {"model": f"{MODEL}-unknown", "input": "Hi.", "messages": [QUESTION]}
    answers = [await edge.http.post(route, json=request, headers=headers) for route in ROUTES]
    async with socket_of(edge, headers) as socket:
        texts = [str(await ask(socket, model=request["model"])), *(answer.text for answer in answers)]
    assert all(f"The local models are: {MODEL}." in text and "large" not in text for text in texts)


async def test_a_rate_covers_every_route_and_says_how_long_to_wait(edge, key, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(caller, "time", SimpleNamespace(monotonic=lambda: clock.now))
    ada, bob = key("ada", requests_per_minute=2), key("bob", requests_per_minute=2)
    for clock.now in (0, 20):
        assert (await edge.post(ada)).status_code == 200
    assert await statuses(edge, ada) == {429}
    refused = await edge.post(ada)
    assert refused.headers["retry-after"] == "40" and "try again in 40s" in refused.text
    assert (await edge.http.get("/v1/models", headers=ada)).status_code == 200
    assert (await edge.post(bob)).status_code == 200
    clock.now = 60
    assert [(await edge.post(ada)).status_code for _ in range(2)] == [200, 429]


def test_keys_that_flood_a_workers_queue_leave_places_for_others():
    def flood(tenant):
        count = 0
        with contextlib.suppress(Overloaded):
            while True:
                places.enter_context(quotas.queue_place(tenant))
                count += 1
        return count

    quotas = TenantQuotas(256)
    with contextlib.ExitStack() as places:
        assert [flood(tenant) for tenant in "abcd"] == [192, 48, 12, 3]
    with contextlib.ExitStack() as places:
        assert flood("") == 256


async def test_one_keys_slow_prompts_keep_no_other_from_a_thread():
    quotas, released = TenantQuotas(256), threading.Event()
    ada, bob = (GenerateRequest(conversation=Conversation(tenant=name)) for name in ("ada", "bob"))
    slow = asyncio.gather(*(quotas.run_in_pool(lambda _: released.wait(DEADLINE), ada) for _ in range(64)))
    await asyncio.sleep(0)
    await quotas.run_in_pool(lambda _: released.set(), bob)
    assert all(await slow)
