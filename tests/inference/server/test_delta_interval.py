"""`delta_interval_ms` in a worker."""

import tempfile
from pathlib import Path

import pytest

from tests.support.conversations import request, user
from tests.support.scripted_model import scripted_model, template_source
from trunkline_inference.server import grpc_service
from trunkline_inference.server.scheduler_thread import _merged
from trunkline_protos.conversation_pb2 import Event, ResumePoint
from trunkline_protos.inference_pb2_grpc import InferenceStub
from trunkline_runtime import rpc
from trunkline_runtime.config.services import ServicesConfig

# Each character is one token. None repeats, since a step would then accept several as a draft.
REPLY = "0123456789ABCDEFGHIJKLMNOPQRST"


@pytest.mark.parametrize("interval", [0, 1000])
async def test_each_token_is_a_delta_only_without_an_interval(interval):
    model = scripted_model(lambda _: REPLY, template_source("json_calls"))
    settings = ServicesConfig(delta_interval_ms=interval)
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/worker"
        async with (
            grpc_service.running(model, "toy", address, Path(folder), settings=settings),
            rpc.connect(address) as channel,
        ):
            stream = InferenceStub(channel).Generate(request([user("hi")]))
            deltas = [event.text async for response in stream for event in response.events if event.text]
    assert "".join(deltas) == REPLY
    assert (deltas == list(REPLY)) == (interval == 0)


def test_a_progress_report_after_a_resume_point_does_not_lose_its_tokens():
    point, report = Event(resume_point=ResumePoint(tokens=[7], checksum=1)), Event(progress={})
    assert _merged([Event(text="a"), point, report]) == [Event(text="a"), report, point]
