import os
import socket
import stat
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from bench.ports import free_port
from trunkline_runtime import errors, rpc
from trunkline_runtime.credentials import SERVICE_SECRET

SERVICE = "test.Echo"


@pytest.fixture(autouse=True)
def no_secret_in_the_environment(monkeypatch):
    monkeypatch.delenv(SERVICE_SECRET.variable, raising=False)


@pytest.fixture
def unix(tmp_path):
    return f"unix:{tmp_path}/s"


@pytest.fixture
def tcp():
    return f"127.0.0.1:{free_port()}"


def echoing(address, state_dir, error=None):
    async def once(request, context):
        async with rpc.statuses_from_errors(context):
            if error:
                raise error
            return request

    async def twice(request, _context):
        yield request
        yield request

    methods = {
        "Once": grpc.unary_unary_rpc_method_handler(once),
        "Twice": grpc.unary_stream_rpc_method_handler(twice),
    }
    handler = grpc.method_handlers_generic_handler(SERVICE, methods)
    return rpc.listening(
        address, state_dir, SERVICE, lambda server: server.add_generic_rpc_handlers([handler])
    )


async def echo(address, message=b"hello", metadata=()):
    async with rpc.connect(address) as channel:
        with rpc.errors_from_statuses("echo service"):
            return await channel.unary_unary(f"/{SERVICE}/Once")(message, metadata=metadata, timeout=60)


async def test_a_socket_needs_no_secret_and_is_never_open_to_other_users(unix, tmp_path, monkeypatch):
    modes = []
    chmod = Path.chmod
    monkeypatch.setattr(
        Path, "chmod", lambda path, mode: (modes.append(path.stat().st_mode), chmod(path, mode))
    )
    umask = os.umask(0)
    try:
        async with echoing(unix, tmp_path):
            modes.append((tmp_path / "s").stat().st_mode)
            assert await echo(unix, metadata=rpc.call_metadata(unix, tmp_path)) == b"hello"
    finally:
        assert os.umask(umask) == 0
    assert not any(mode & (stat.S_IRWXG | stat.S_IRWXO) for mode in modes)
    assert SERVICE_SECRET.find(tmp_path) is None


@pytest.mark.parametrize("transport", ["unix", "tcp"])
async def test_health_answers_without_the_secret(transport, request, tmp_path):
    address = request.getfixturevalue(transport)
    async with echoing(address, tmp_path), rpc.connect(address) as channel:
        for name in ("", SERVICE):
            answer = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=name)
            )
            assert answer.status == health_pb2.HealthCheckResponse.SERVING


async def test_reflection_lists_the_service_to_those_with_the_secret(tcp, tmp_path):
    question = reflection_pb2.ServerReflectionRequest(list_services="")
    async with echoing(tcp, tmp_path), rpc.connect(tcp) as channel:
        ask = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        [answer] = [each async for each in ask([question], metadata=rpc.call_metadata(tcp, tmp_path))]
        assert await ask([question]).code() == grpc.StatusCode.UNAUTHENTICATED
    listed = {each.name for each in answer.list_services_response.service}
    assert {SERVICE, "trunkline.v1.Operations", "grpc.health.v1.Health"} <= listed


async def test_a_caller_with_the_same_state_folder_is_let_in_over_tcp(tcp, tmp_path):
    async with echoing(tcp, tmp_path):
        assert await echo(tcp, metadata=rpc.call_metadata(tcp, tmp_path)) == b"hello"


@pytest.mark.parametrize("metadata", [(), ((rpc.SECRET_HEADER, ""),), ((rpc.SECRET_HEADER, "wrong"),)])
async def test_tcp_refuses_calls_and_streams_without_the_secret(tcp, tmp_path, metadata):
    async with echoing(tcp, tmp_path), rpc.connect(tcp) as channel:
        with pytest.raises(errors.Unavailable, match="TRUNKLINE_SERVICE_SECRET does not match"):
            await echo(tcp, metadata=metadata)
        stream = channel.unary_stream(f"/{SERVICE}/Twice")(b"hello", metadata=metadata, timeout=60)
        assert await stream.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    "kind",
    [
        errors.InvalidRequest,
        errors.ContextOverflow,
        errors.UnknownToolSet,
        errors.Overloaded,
        errors.Unavailable,
    ],
)
async def test_the_caller_gets_the_error_that_the_service_raised(unix, tmp_path, kind):
    async with echoing(unix, tmp_path, kind("100% größer\nthan it may be")):
        with pytest.raises(kind, match=r"100% größer\nthan it may be$"):
            await echo(unix)


@pytest.mark.parametrize("text", ["😀" * 10_000, "\ud83d" * 10_000], ids=["wide", "surrogates"])
async def test_an_error_keeps_its_kind_whatever_text_it_quotes(unix, tmp_path, text):
    async with echoing(unix, tmp_path, errors.InvalidRequest(f"Bad name: {text}")):
        with pytest.raises(errors.InvalidRequest, match=r"^Bad name: "):
            await echo(unix)


async def test_a_service_that_is_down_is_named(unix):
    with pytest.raises(errors.Unavailable, match="The echo service failed"):
        await echo(unix)


async def test_a_large_message_passes_and_one_past_the_limit_is_not_worth_a_retry(unix, tmp_path):
    large = bytes(8 * 1024 * 1024)
    async with echoing(unix, tmp_path):
        assert await echo(unix, large) == large
        with pytest.raises(errors.InvalidRequest, match="64 MB"):
            await echo(unix, bytes(rpc.MAX_MESSAGE_BYTES + 1))


@pytest.mark.parametrize("transport", ["unix", "tcp"])
async def test_a_taken_address_is_refused_and_its_owner_keeps_it(transport, request, tmp_path):
    address = request.getfixturevalue(transport)
    async with echoing(address, tmp_path):
        with pytest.raises(errors.StartupError, match=f"Cannot listen on {address}: it is taken"):
            async with echoing(address, tmp_path):
                pass
        assert await echo(address, metadata=rpc.call_metadata(address, tmp_path)) == b"hello"


async def test_a_socket_that_a_dead_service_left_is_reused(unix, tmp_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(tmp_path / "s"))
    async with echoing(unix, tmp_path):
        assert await echo(unix) == b"hello"


@pytest.mark.parametrize(("name", "cause"), [("absent/s", "folder does not exist"), ("s" * 120, "too long")])
async def test_a_socket_that_cannot_be_made_is_refused_with_the_cause(tmp_path, name, cause):
    with pytest.raises(errors.StartupError, match=cause):
        async with echoing(f"unix:{tmp_path}/{name}", tmp_path):
            pass


async def test_a_file_in_the_place_of_the_socket_is_left_alone(unix, tmp_path):
    (tmp_path / "s").write_text("notes")
    with pytest.raises(errors.StartupError, match="it is taken"):
        async with echoing(unix, tmp_path):
            pass
    assert (tmp_path / "s").read_text() == "notes"


async def test_a_service_that_is_not_running_is_reported_in_plain_words(unix, tcp):
    for address in (unix, tcp):
        with pytest.raises(errors.Unavailable, match=r"^The echo service failed: it is not running$"):
            await echo(address)
