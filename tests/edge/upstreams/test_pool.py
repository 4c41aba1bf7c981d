"""Configuration, routing and the catalog."""

import pytest

from tests.edge.upstreams.mock_upstream import CHAT
from tests.edge.upstreams.replies import HANG, Raw, Turn
from trunkline_edge.upstreams import listing
from trunkline_edge.upstreams.pool import ASSUMED_CONTEXT, connected_upstreams
from trunkline_runtime.config import load_config
from trunkline_runtime.errors import StartupError


async def test_the_first_upstream_with_a_pattern_gets_the_model_whatever_the_lists_say(edge, mock):
    mock.will(Turn("One."), Turn("Two."))
    for name in ("chat-1", "chat-unlisted"):
        await edge.respond(model=name)
    assert [seen.path for seen in mock.requests] == [CHAT, CHAT]
    assert (await edge.refusal(400, model="unmatched"))["code"] == "model_not_found"


async def test_the_catalog_has_each_usable_model_with_its_own_limits(edge):
    catalog = {entry["slug"]: entry for entry in (await edge.http.get("/v1/models")).json()["models"]}
    assert {name: entry["context_window"] for name, entry in catalog.items()} == {
        "gpt-5": ASSUMED_CONTEXT,
        "chat-1": 32_768,
        "resp-1": 50_000,
        **dict.fromkeys(["co-responses", "co-chat", "co-blind", "co-unlabelled"], 90_000),
    }
    assert all(entry["apply_patch_tool_type"] == "freeform" for entry in catalog.values())
    assert ["image" in catalog[name]["input_modalities"] for name in ("co-chat", "co-blind")] == [True, False]
    levels = catalog["co-responses"]["supported_reasoning_levels"]
    assert [level["effort"] for level in levels] == ["low", "medium", "high"]


async def test_an_upstream_that_hangs_keeps_its_exact_names_and_holds_up_no_other(config, mock, monkeypatch):
    monkeypatch.setattr(listing, "WAIT_SECONDS", 1)
    mock.overrides["/v1/models"] = Raw([HANG])
    async with connected_upstreams(config) as upstreams:
        names = [each.model for each in await upstreams.descriptions()]
    assert names[:2] == ["gpt-5", "co-responses"]


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ('kind = "chat"\nmodels = ["m"]', "`base_url` is missing"),
        ('kind = "chat"\nbase_url = "localhost:80"', "`base_url` must be"),
        ('kind = "chat"\nbase_url = "http://me:sk-secret@lab"', "no user or password"),
        ('kind = "chat"\nbase_url = "http://lab"', "`models` must list"),
        ('kind = "chat"\nbase_url = "http://lab"\nclient_id = "c"', "only for"),
        ('kind = "copilot"\nextra_body = { model = "m" }', "cannot set `model`"),
        ('kind = "copilot"\napi_key_env = "sk-secret"', "not the key itself"),
        ('kind = "copilot"\ntool_types = ["function", "mcp"]', "refuses `mcp`"),
        ('kind = "copilot"\nheaders = { a = "sk-secret\\nb" }', "one line"),
    ],
)
def test_a_table_that_cannot_work_is_refused_without_showing_a_secret(tmp_path, table, complaint):
    (path := tmp_path / "trunkline.toml").write_text(f"[upstreams.lab]\n{table}")
    with pytest.raises(StartupError, match=complaint) as raised:
        load_config(path)
    assert "[upstreams.lab]" in str(raised.value) and "sk-secret" not in str(raised.value)
