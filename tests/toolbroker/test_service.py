import asyncio
import signal
import sys

import pytest

from tests.toolbroker.offers import tool
from trunkline_protos.conversation_pb2 import WrittenCall
from trunkline_protos.toolbroker_pb2 import OfferRequest, ResolveRequest
from trunkline_protos.toolbroker_pb2_grpc import ToolbrokerStub
from trunkline_runtime import rpc
from trunkline_runtime.errors import InvalidRequest, UnknownToolSet
from trunkline_toolbroker.service import running

OFFER = OfferRequest(tools=[tool("mcp__docs", "find", {"properties": {"limit": {"type": "integer"}}})])
CALL = WrittenCall(name="docs.find", arguments='{"limit": "7"}')
SERVE = """
import asyncio, sys
from trunkline_runtime.config import Config
from trunkline_toolbroker.service import serve
asyncio.run(serve(Config(state_dir=sys.argv[1]), sys.argv[2]))
"""


@pytest.fixture
def address(tmp_path):
    return f"unix:{tmp_path}/s"


async def test_a_restarted_broker_asks_for_the_offer_again(address, tmp_path):
    async with running(address, tmp_path), rpc.connect(address) as channel:
        before = await ToolbrokerStub(channel).Offer(OFFER)
    request = ResolveRequest(digest=before.digest, call=CALL)
    async with running(address, tmp_path), rpc.connect(address) as channel:
        broker = ToolbrokerStub(channel)
        with pytest.raises(UnknownToolSet), rpc.errors_from_statuses("toolbroker"):
            await broker.Resolve(request, wait_for_ready=True, timeout=30)
        assert await broker.Offer(OFFER) == before
        call = (await broker.Resolve(request)).call
    assert (call.name.namespace, call.name.name, call.arguments) == ("mcp__docs", "find", '{"limit":7}')


async def test_a_bad_offer_reaches_the_caller_with_its_cause(address, tmp_path):
    async with running(address, tmp_path), rpc.connect(address) as channel:
        with pytest.raises(InvalidRequest, match="'größe' must be"), rpc.errors_from_statuses("toolbroker"):
            await ToolbrokerStub(channel).Offer(OfferRequest(tools=[tool("", "größe", [])]))


async def test_another_process_gives_the_same_offer_and_stops_on_sigterm(address, tmp_path):
    offer = OfferRequest(
        tools=[tool("a.b", "c d"), tool("a_b", "c_d"), tool("", "a_b__c_d"), tool("e", "C_D")]
    )
    async with running(address, tmp_path), rpc.connect(address) as channel:
        expected = await ToolbrokerStub(channel).Offer(offer)
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", SERVE, tmp_path, address)
    try:
        async with rpc.connect(address) as channel:
            assert await ToolbrokerStub(channel).Offer(offer, wait_for_ready=True, timeout=60) == expected
    finally:
        process.send_signal(signal.SIGTERM)
        status = await asyncio.wait_for(process.wait(), 30)
    assert status == 0


async def test_a_broker_without_servers_does_not_import_the_sdk(address, tmp_path):
    script = """
import asyncio, pathlib, sys
from trunkline_toolbroker.service import running
async def main():
    async with running(sys.argv[2], pathlib.Path(sys.argv[1])):
        pass
asyncio.run(main())
sys.exit("mcp" in sys.modules or "httpx2" in sys.modules)
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, tmp_path, address)
    assert await process.wait() == 0
