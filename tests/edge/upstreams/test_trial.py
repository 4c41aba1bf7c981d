"""What `trunkline doctor` finds out about an upstream."""

from msgspec.structs import replace

from tests.edge.upstreams.replies import Turn, error, whole
from trunkline_edge.upstreams.pool import connected_upstreams
from trunkline_edge.upstreams.trial import try_upstream


async def findings(config, name, *models):
    settings = replace(config.upstreams[name], models=models)
    async with connected_upstreams(replace(config, upstreams={name: settings})) as pool:
        return [f"{verdict}: {text}" async for verdict, text in try_upstream(pool.upstreams[0])]


async def test_one_short_turn_shows_that_the_whole_path_works(config, mock):
    mock.will(Turn("OK."))
    assert await findings(config, "plan", "co-*") == ["fine: 'co-responses' answers."]
    assert mock.last["max_output_tokens"] == 16


async def test_a_model_that_is_listed_but_refused_is_a_fault(config, mock):
    mock.will(*[error(403, "Forbidden")] * 2, error(400, "No", "model_not_supported"))
    [disabled, refused] = sorted(await findings(config, "plan", "co-chat", "co-disabled"), reverse=True)
    assert disabled.startswith("fault") and "not enabled for the account" in disabled
    assert refused.startswith("fault") and "each plan, organisation and app" in refused


async def test_an_embedding_model_is_no_fault_whatever_its_name(config, mock):
    mock.will(error(400, '"chat-1" does not support chat'))
    mock.overrides["/v1/embeddings"] = whole({"data": [{"embedding": [1]}]})
    assert await findings(config, "lab", "chat-1") == ["fine: 'chat-1' makes embeddings."]


async def test_a_misspelt_name_and_an_idle_pattern_are_named(config, mock):
    mock.will(error(404, "No such model"), Turn("OK."), Turn("OK."))
    idle, misspelt, alias, fine = await findings(config, "lab", "caht-1", "alias", "chat-*", "qwen*")
    assert idle.startswith("note: The pattern 'qwen*'")
    assert misspelt.startswith("fault: It lists no model 'caht-1'. Did you mean 'chat-1'?")
    assert (alias, fine) == ("note: It lists no model 'alias'.\n'alias' answers.", "fine: 'chat-1' answers.")


async def test_a_server_with_no_list_is_judged_by_its_answer(config, mock):
    mock.overrides["/v1/models"] = error(404, "Not found")
    mock.will(Turn("OK."), error(404, "Not found"))
    [served], [unserved] = [await findings(config, "lab", "chat-1") for _ in range(2)]
    assert served.startswith("note") and unserved.startswith("fault") and "`base_url`" in unserved


async def test_a_bad_key_or_login_says_how_to_mend_it(config, monkeypatch):
    monkeypatch.setenv("MOCK_GITHUB_TOKEN", "gho_revoked")
    monkeypatch.setenv("MOCK_KEY", "sk-wrong-key")
    [key], [login] = await findings(config, "lab", "chat-1"), await findings(config, "plan", "co-*")
    assert "Check its key" in key and "sk-wrong-key" not in key
    assert "trunkline login copilot plan" in login
