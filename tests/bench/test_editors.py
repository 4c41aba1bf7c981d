from bench.editors.sides import Timed, timings, with_equal_output


def keystroke(output_tokens, seconds):
    details = {"cached_tokens": 70}
    usage = {"prompt_tokens": 100, "prompt_tokens_details": details, "completion_tokens": output_tokens}
    return Timed({"usage": usage}, seconds, 2 * seconds)


def test_only_keystrokes_of_equal_output_are_compared():
    results = {"ours": [keystroke(16, 1), keystroke(16, 9)], "peer": [keystroke(16, 2), keystroke(3, 0.1)]}
    work = {"requests": 1, "computed_tokens": 30, "output_tokens": 16}
    assert timings(with_equal_output(results)) == {
        "ours": {"ms": 1000, "cpu_ms": 2000} | work,
        "peer": {"ms": 2000, "cpu_ms": 4000} | work,
    }
    assert timings(with_equal_output({name: timed[1:] for name, timed in results.items()})) == {}
