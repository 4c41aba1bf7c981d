import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.toolbroker.servers.brokers import broker_with, eventually, request
from tests.toolbroker.servers.http_server import http_server
from trunkline_protos.toolbroker_pb2 import ServerChoice
from trunkline_runtime.allowed_urls import is_allowed
from trunkline_runtime.config import McpServerConfig
from trunkline_toolbroker.servers import requested

ALLOWED = ["https://tools.example/team/mcp"]


def at(url, tenant="", label="asked", **headers):
    return ServerChoice(label=label, url=url, tenant=tenant, headers=headers)


@pytest.mark.parametrize("rest", ["", "/", "/below", "?key=1"])
def test_an_entry_allows_its_own_path_and_what_is_below(rest):
    assert is_allowed(ALLOWED, f"https://TOOLS.example:443/team/mcp{rest}")


@pytest.mark.parametrize(
    "url",
    [
        "http://tools.example/team/mcp",
        "https://tools.example:444/team/mcp",
        "https://tools.example:port/team/mcp",
        "https://tools.example.other.example/team/mcp",
        "https://tools.example@other.example/team/mcp",
        "https://me:word@tools.example/team/mcp",
        "https://tools.example/team",
        "https://tools.example/team/mcp2",
        "https://tools.example/team/mcp/../x",
        "https://tools.example/team/mcp/%2e%2E/x",
        "https://tools.example/team/mcp/..;/x",
        "https://tools.example/team/mcp/..%2fx",
        "https://tools.example/team/mcp/%252e%252e/x",
        "https://tools.exam\nple/team/mcp",
        "file:///team/mcp",
    ],
)
def test_an_entry_allows_nothing_that_only_looks_like_it(url):
    assert not is_allowed(ALLOWED, url)


@given(st.lists(st.sampled_from([*"/\\.@:#?;% \t", "..", "%2e", "x", "/team/mcp", "tools.example", "443"])))
def test_the_http_client_reads_an_allowed_url_as_we_do(pieces):
    for start in ("https://", "https://tools.example", ALLOWED[0]):
        if is_allowed(ALLOWED, url := start + "".join(pieces)):
            read = httpx2.URL(url)
            assert (read.host, read.port, read.path.split("/")[1:3]) == (
                "tools.example",
                None,
                ["team", "mcp"],
            )


async def test_a_url_or_header_that_is_not_allowed_contacts_nobody(remote):
    async with broker_with(allowed=[f"{remote.url}/inner"], own=McpServerConfig("true")) as broker:
        for label in ("asked", "own"):
            assert "allowed_mcp_urls" in (await broker.list(at(remote.url, label=label))).error
        assert "allowed_mcp_urls" in await broker.error(at(remote.url), "echo")
        assert "cannot set" in (await broker.list(at(f"{remote.url}/inner", Host="other.example"))).error
        assert "one line" in (await broker.list(at(f"{remote.url}/inner", a="1\r\nb: 2"))).error
    assert not remote.requests


async def test_a_redirect_is_followed_only_to_an_allowed_url(remote):
    allowed = [f"{remote.origin}/moved", f"{remote.url}/inner"]
    async with http_server() as other, broker_with(allowed=allowed) as broker:
        for target in ("/mcp", other.url):
            assert "redirects" in (await broker.list(at(f"{remote.origin}/moved?to={target}"))).error
        assert not remote.requests and not other.requests
        assert await broker.text(at(f"{remote.origin}/moved?to=/mcp/inner"), "echo") == "{}"


async def test_a_configured_url_keeps_its_limits_but_not_its_credentials(remote, monkeypatch):
    monkeypatch.setenv("TOKEN", "ours")
    credentials = {
        "bearer_token_env_var": "TOKEN",
        "http_headers": {"a": "ours"},
        "env_http_headers": {"b": "TOKEN"},
    }
    async with broker_with(
        own=McpServerConfig(url=remote.url, disabled_tools=("die",), **credentials)
    ) as broker:
        await broker.text(at("", label="own", theirs="1"), "echo")
        assert not any("theirs" in headers for headers, _ in remote.requests)
        remote.requests.clear()
        assert "die" not in await broker.names(at(remote.url, label="own", theirs="1"))
        assert all("theirs" in headers and "ours" not in str(headers) for headers, _ in remote.requests)


async def test_connections_are_per_tenant_and_headers_bounded_and_closed_when_idle(remote, monkeypatch):
    monkeypatch.setattr(requested, "MAX_CONNECTIONS_PER_TENANT", 2)
    async with broker_with(allowed=[remote.url]) as broker:
        choices = [at(remote.url, "a"), at(remote.url, "a", key="1"), at(remote.url, "b")]
        for choice in choices * 2:
            await broker.names(choice)
        assert len(remote.sessions) == remote.methods().count("initialize") == 3
        calls = [broker.stub.Call(request(choice, "hang")) for choice in choices[:2]]
        await eventually(lambda: len(remote.calls) == 2)
        third = at(remote.url, "a", key="2")
        assert "are in use" in (await broker.list(third)).error
        calls[0].cancel()
        await eventually(lambda: remote.script.cancelled)
        await broker.names(third)
        await eventually(lambda: len(remote.sessions) == 3)
        monkeypatch.setattr(requested, "IDLE_SECONDS", 0.01)
        await broker.names(choices[2])
        await eventually(lambda: len(remote.sessions) == 2)
        assert calls[1].cancel()
