import pytest

from tests.edge.upstreams.mock_upstream import GITHUB_TOKEN, KEY
from tests.edge.upstreams.test_client_apis import chat, messages  # noqa: F401
from trunkline_edge.upstreams import model


@pytest.fixture
def config_file(mock, state, monkeypatch):
    monkeypatch.setenv("MOCK_KEY", KEY)
    monkeypatch.setenv("MOCK_GITHUB_TOKEN", GITHUB_TOKEN)
    monkeypatch.setattr(model, "RETRY_DELAYS", (0, 0))
    (path := state / "trunkline.toml").write_text(f"""
        state_dir = "."
        [upstreams.plan]
        kind = "copilot"
        github_api_url = "{mock.url}"
        api_key_env = "MOCK_GITHUB_TOKEN"
        models = ["claude-*.*"]
        [upstreams.anthropic]
        kind = "messages"
        base_url = "{mock.url}/anthropic"
        api_key_env = "MOCK_KEY"
        models = ["claude-*", "unlisted-*"]
        [upstreams.openrouter]
        kind = "chat"
        base_url = "{mock.url}/v1"
        api_key_env = "MOCK_KEY"
        models = ["anthropic/*", "chat-1"]
    """)
    return path
