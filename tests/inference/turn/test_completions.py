import dataclasses
import random

import pytest

from tests.support.code_model import MIDDLE, PAD, PREFIX, SUFFIX, code_model
from tests.support.fake_backends import CheckpointBackend, PagedBackend
from tests.support.scripted_model import END
from trunkline_inference.scheduler.scheduler import Scheduler
from trunkline_inference.turn.processor import TurnProcessor
from trunkline_protos.conversation_pb2 import Conversation, Finish
from trunkline_runtime.errors import ContextOverflow, InvalidRequest


class Completer:
    def __init__(self, model):
        self.model = model
        self.scheduler = Scheduler(model.backend)
        self._turns = TurnProcessor(model)

    def prepare(self, prompt, suffix=None, **sampling):
        given = {"text": prompt} if isinstance(prompt, str) else {"tokens": prompt}
        conversation = Conversation(completion={"prompt": given, "suffix": suffix}, sampling=sampling)
        return self._turns.completions.prepare(conversation)

    def markers(self, prompt, suffix=None):
        """The prompt's text, and the markers that its tokens hold."""
        tokenizer, tokens = self.model.tokenizer, self.prepare(prompt, suffix).sequence.tokens
        texts = {token: text for text, token in tokenizer.vocabulary.markers.items()}
        return tokenizer.decode(tokens).decode(), [texts[token] for token in tokens if token in texts]

    def run(self, prompt, suffix="", **sampling):
        turn, events = self.prepare(prompt, suffix, **sampling), []
        self.scheduler.submit(turn.sequence)
        while self.scheduler.has_work:
            if self.scheduler.step():
                events += self._turns.progress(turn)
        return "".join(event.text for event in events), events[-1].finish


def test_markers_count_in_a_raw_prompt_and_stay_text_beside_a_suffix():
    completer = Completer(code_model(""))
    whole = f"{PREFIX}a{END}{SUFFIX}b{MIDDLE}{MIDDLE}"
    assert completer.markers(f"a{END}", f"b{MIDDLE}") == (whole, [PREFIX, SUFFIX, MIDDLE])
    assert completer.markers(whole) == (whole, [PREFIX, END, SUFFIX, MIDDLE, MIDDLE])


def test_codestral_gets_the_suffix_first_behind_one_bos():
    model = code_model("", ("<s>", "[PREFIX]", "[SUFFIX]"))
    model.tokenizer.vocabulary = dataclasses.replace(
        model.tokenizer.vocabulary, bos_text="<s>", adds_bos=True
    )
    completer = Completer(model)
    assert completer.markers("a", "b")[0] == "<s>[SUFFIX]b[PREFIX]a"
    assert completer.markers("<s>a")[0] == completer.markers("a")[0] == "<s>a"


def test_what_a_model_cannot_take_is_refused():
    completer = Completer(code_model("", markers=(), context=64))
    assert completer.markers("a", "") == ("a", [])
    for arguments, cause in [
        (("a", "b"), "no tokens for fill"),
        (([1, 9999],), "no token 9999"),
        (("",), "empty"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            completer.prepare(*arguments)
    for size, words in [(64, "has 64 tokens"), (10**7, "has at least")]:
        with pytest.raises(ContextOverflow, match=words):
            completer.prepare("x" * size)


@pytest.mark.parametrize("end", [END, PAD, SUFFIX])
def test_the_text_is_the_reply_up_to_its_first_stop_or_its_limit(end):
    dice, letters = random.Random(end), "ab\n日"
    completer = Completer(code_model(reply := "".join(dice.choices(letters, k=12)), end=end))
    for _ in range(40):
        stop, limit = "".join(dice.choices(letters, k=dice.randint(1, 4))), dice.randint(1, 30)
        text, finish = completer.run(reply, stop=[stop], max_output_tokens=limit)
        written = reply.encode()[:limit].decode(errors="ignore")
        assert text == written.partition(stop)[0]
        has_stopped = stop in written or limit > len(reply.encode())
        assert finish.reason == (Finish.REASON_STOP if has_stopped else Finish.REASON_MAX_OUTPUT_TOKENS)


@pytest.mark.parametrize("backend", [PagedBackend, CheckpointBackend])
def test_keystrokes_reuse_the_prefix_and_leave_one_slot(backend):
    completer = Completer(code_model("ok", backend=backend))
    for typed in range(8):
        text, finish = completer.run("x" * 300 + "y" * typed, "z" * 200)
        assert text == "ok"
        assert finish.usage.cached_tokens >= (295 if typed else 0)
    assert len(completer.scheduler.cache.idle) == 1


@pytest.mark.parametrize(("row_seconds", "chunk"), [(0.01, 128), (0.00001, 512)])
def test_a_slow_device_prefills_in_short_passes_and_a_cancelled_one_is_not_lost(row_seconds, chunk):
    completer = Completer(code_model("ok", max_batch_tokens=512, row_seconds=row_seconds))
    sequence = completer.prepare("x" * 1000, "").sequence
    completer.scheduler.submit(sequence)
    completer.scheduler.step()
    completer.scheduler.cancel(sequence)
    assert completer.run("x" * 1001)[1].usage.cached_tokens == chunk
