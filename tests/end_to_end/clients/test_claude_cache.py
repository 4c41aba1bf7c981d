"""Twenty turns of each real agent on a Claude that refuses and bills as Anthropic documents it."""

import asyncio

from tests.edge.upstreams.conftest import broker, config, edge, mock, state  # noqa: F401
from tests.edge.upstreams.messages.billing import share_read
from tests.edge.upstreams.messages.conftest import config_file  # noqa: F401
from tests.edge.upstreams.messages.mock_claude import OPUS
from tests.edge.upstreams.messages.test_cache import assert_each_reads_all_of_the_last
from tests.edge.upstreams.replies import Turn
from tests.end_to_end.clients.runs import run_claude
from tests.end_to_end.stack import run_codex

NUM_TURNS = 20
# This turn's calls and results are more blocks than a mark looks back.
WIDE_TURN, WIDE_CALLS = 7, 12


def will_read_files(mock, project, reading):  # noqa: F811
    for turn in range(NUM_TURNS - 1):
        files = [project / f"notes-{turn}-{n}.txt" for n in range(WIDE_CALLS if turn == WIDE_TURN else 1)]
        for file in files:
            file.write_text("".join(f"Line {line} of {file.stem}.\n" for line in range(100)))
        mock.will(Turn(f"Step {turn}.", [reading(file) for file in files], f"Plan {turn}."))
    mock.will(Turn("Done."))


def assert_cached(mock):  # noqa: F811
    bills = mock.claude.cache.bills
    print(f"{share_read(bills):.1%} of {sum(bill.whole for bill in bills)} input tokens were cached.")
    assert len(bills) == NUM_TURNS and f"Line 99 of notes-{NUM_TURNS - 2}-0." in str(mock.last)
    assert share_read(bills) >= 0.9
    assert_each_reads_all_of_the_last(bills)
    assert str(mock.last).count("'signature'") == NUM_TURNS - 1


async def test_codex_reads_nine_tenths_of_its_input_from_the_cache(edge, mock, project):  # noqa: F811
    will_read_files(mock, project, lambda file: ("exec_command", {"cmd": f"cat {file.name}", "login": False}))
    url, settings = f"http://127.0.0.1:{edge.port}", "model_reasoning_effort = 'high'"
    items, last = await asyncio.to_thread(run_codex, url, project, "Read.", settings, after=["-m", OPUS])
    assert items[-1]["text"] == "Done."
    assert last["usage"]["cached_input_tokens"] == sum(bill.read for bill in mock.claude.cache.bills)
    assert_cached(mock)


async def test_claude_code_reads_nine_tenths_of_its_input_from_the_cache(edge, mock, project):  # noqa: F811
    will_read_files(mock, project, lambda file: ("Read", {"file_path": str(file)}))
    mock.script[3].calls.append(("ToolSearch", {"query": "select:NotebookEdit"}))
    url = f"http://127.0.0.1:{edge.port}"
    *_, last = await asyncio.to_thread(run_claude, url, project, "Read.", "--model", OPUS)
    assert last["result"] == "Done." and "NotebookEdit" in [tool["name"] for tool in mock.last["tools"]]
    assert_cached(mock)
