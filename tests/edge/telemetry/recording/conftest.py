import pytest
from msgspec.structs import replace

from tests.edge.auth.conftest import file, key  # noqa: F401
from tests.edge.conftest import edge, state, worker  # noqa: F401
from tests.edge.scripted_worker import MODEL
from tests.edge.turn.server_tools.conftest import broker, servers  # noqa: F401
from tests.edge.upstreams.conftest import mock  # noqa: F401
from tests.edge.upstreams.mock_upstream import KEY
from trunkline_runtime.config import McpServerConfig, load_config
from trunkline_runtime.config.routes import RouteConfig
from trunkline_runtime.credentials import API_KEY


@pytest.fixture
def config(mock, state, servers, monkeypatch):  # noqa: F811
    """A local model without a price, an upstream with one priced model, and a route over both."""
    monkeypatch.setenv("MOCK_KEY", KEY)
    (path := state / "trunkline.toml").write_text(f"""
        state_dir = "."
        [upstreams.lab]
        kind = "chat"
        base_url = "{mock.url}/v1"
        api_key_env = "MOCK_KEY"
        models = ["chat-*"]
        [prices.chat-1]
        input = 2
        cached = 0.5
        cache_write = 3
        output = 10
    """)
    return replace(
        load_config(path),
        routes={"auto": RouteConfig(("chat-1", MODEL))},
        mcp_servers={"journal": servers["one"], "gone": McpServerConfig(command="no-such-program")},
    )


@pytest.fixture
def owner(state):  # noqa: F811
    return lambda: {"x-api-key": API_KEY.ensure(state)}
