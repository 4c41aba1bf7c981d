import itertools
from collections import Counter

from bench.cpu.client import Answer
from bench.cpu.figures import OURS
from bench.workday.figures import workday_figures
from bench.workday.scenario import Pause, Restart, Turn, workday


def test_the_scenario_is_the_one_that_the_figures_were_taken_on():
    events = list(workday(0.2))
    turns = [event for event in events if isinstance(event, Turn)]
    causes = {
        "new_session": 3,
        "tool_result": 34,
        "follow_up": 5,
        "sub_agent": 2,
        "restart": 1,
        "compaction": 2,
    }
    assert Counter(turn.cause for turn in turns) == causes
    assert round(sum(event.seconds for event in events if isinstance(event, Pause))) == 608
    assert events.count(Restart()) == 1


def test_a_follow_up_or_a_result_only_adds_to_the_history():
    turns = [event for event in workday(0.2) if isinstance(event, Turn)]
    for last, turn in itertools.pairwise(turns):
        history = last.request["input"]
        if turn.cause in ("tool_result", "follow_up", "restart"):
            assert turn.request["input"][: len(history)] == history


def test_waits_add_up_by_cause_and_unequal_work_shows():
    def day(follow_up_seconds, output_tokens=10):
        follow_up = Answer(follow_up_seconds + 1, follow_up_seconds, 100, 90, output_tokens, "")
        return [("tool_result", Answer(3, 1, 50, 20, 10, "")), ("follow_up", follow_up)]

    figures = workday_figures({OURS: day(1), "peer": day(6), "brief": day(1, output_tokens=2)})
    assert figures[OURS]["by_cause"] == {
        "tool_result": {"seconds": 1, "tokens": 30},
        "follow_up": {"seconds": 1, "tokens": 10},
        "output": {"seconds": 3, "tokens": 20},
    }
    ratios = [figures["peer"][f"{name}_ratio"] for name in ("wait", "first_token", "tool_turn")]
    assert ratios == [0.5, 0.286, 1]
    assert figures["peer"]["same_work"] and not figures["brief"]["same_work"]
