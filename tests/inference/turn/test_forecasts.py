"""After a pause, a prompt computes only what nobody could know, however its template rewrites history."""

import copy
import dataclasses
import functools

import numpy as np
import pytest

from tests.inference.syntax.families import family_named, source_of
from tests.inference.worker import Worker
from tests.support.conversations import assistant, call, function, reasoning, result, system, user
from tests.support.fake_backends import CheckpointBackend, PagedBackend
from trunkline_inference.core.backend import SamplingSettings
from trunkline_inference.core.loaded_model import LoadedModel

TOOLS = [function("read", {"path": {"type": "string"}}, namespace="fs")]
# With what ends an answer, and what the generation prompt has already written of the reasoning.
REWRITING = {
    "drops_reasoning": ("<|im_end|>", ""),
    "Qwen-Qwen3-0.6B": ("<|im_end|>", ""),
    "Qwen3.5-4B": ("<|im_end|>", "<think>"),
    "google-gemma-4-31B-it": ("<turn|>", ""),
    "openai-gpt-oss-120b": ("<|return|>", ""),
    "MiniMax-M2": ("[e~[", "<think>"),
}
OTHERS = {"json_calls": ("<|im_end|>", ""), "Mistral-Small-3.2-24B-Instruct-2506": ("</s>", "")}
# The markers around a message, in the tests' vocabulary of mostly single bytes.
FRAME_TOKENS = 40
hybrid = functools.partial(CheckpointBackend, max_checkpoints=3)
# It has room for one conversation, so the other must wait in host memory.
one_slot = functools.partial(CheckpointBackend, max_slots=1)
every_backend = pytest.mark.parametrize(
    "backend", [PagedBackend, hybrid, one_slot], ids=["paged", "hybrid", "one"]
)


class Agent:
    """A conversation with a model that recites what it is given, under one template."""

    def __init__(self, name, backend, pauses=True):
        self.family, self.pauses = family_named(name), pauses
        self.answer_end, self.opened = (REWRITING | OTHERS)[name]
        self.reasons = name in REWRITING
        self.tokenizer = tokenizer = self._tokenizer()
        engine = backend(self._recite, context=8192, max_batch_tokens=512)
        model = LoadedModel(
            engine, tokenizer, source_of(name), SamplingSettings(temperature=0), "script", "CPU"
        )
        self.worker = Worker(model, max_swapped_bytes=10**5)
        self.items, self.prompts, self.script = [system("Work with care.")], [], {}

    def _tokenizer(self):
        tokenizer = copy.copy(self.family.tokenizer)
        vocabulary = tokenizer.vocabulary
        ends = vocabulary.end_tokens | {vocabulary.markers[self.answer_end]}
        tokenizer.vocabulary = dataclasses.replace(vocabulary, end_tokens=ends)
        return tokenizer

    def _recite(self, tokens):
        logits = np.zeros(len(self.tokenizer.vocabulary.pieces), np.float32)
        logits[self.script.get(len(tokens), 0)] = 1
        return logits

    def calls(self, name="fs__read"):
        number = len(self.items)
        arguments = {"path": f"{number}/" + "folder/" * 30}
        computed = self._turn(self.family.turn_of_calls((name, arguments)) + self.family.end)
        self._pause(call("fs__read", arguments, f"call{number:05}"))
        self.items.append(result("OUTCOME " * 20, f"call{number:05}"))
        return computed

    def answers(self):
        computed = self._turn(self.family.says(text := "ANSWER " * 20 + "end.") + self.answer_end)
        self._pause(assistant(text))
        return computed

    def _turn(self, reply):
        """Returns the tokens of the prompt that had to be computed."""
        thought = "THOUGHT " * 20 + "end."
        opening, closing = self.family.thought_tags
        reply = (opening + thought + closing).removeprefix(self.opened) + reply if self.reasons else reply
        start = self.worker.count_tokens(self.items, TOOLS)
        self.script = dict(enumerate(self.tokenizer.encode_marked(reply), start))
        outcome = self.worker.run(self.items, TOOLS)
        assert outcome.reasoning.strip() == thought * self.reasons and (outcome.calls or outcome.text)
        self.items += [reasoning(outcome.reasoning)] * self.reasons
        self.prompts.append(outcome.prompt_tokens)
        return outcome.prompt_tokens[outcome.finish.usage.cached_tokens :]

    def _pause(self, item):
        self.items.append(item)
        if self.pauses:
            self.worker.pause(self.items, TOOLS)

    def follow_ups(self):
        """Three runs. Returns what the later two computed at their user's message."""
        computed = []
        for number in range(3):
            self.items.append(user(f"{number}. QUESTION?"))
            computed.append(self.calls())
            self.calls()
            self.answers()
        return computed[1:]

    def is_only(self, computed, text):
        is_whole = text.encode() in self.tokenizer.decode(computed)
        return is_whole and len(computed) <= len(self.tokenizer.encode(text)) + FRAME_TOKENS


@functools.cache
def without_pauses(name):
    agent = Agent(name, PagedBackend, pauses=False)
    return agent, agent.follow_ups()


@pytest.mark.parametrize("backend", [PagedBackend, hybrid], ids=["paged", "hybrid"])
@pytest.mark.parametrize("name", [*REWRITING, "Mistral-Small-3.2-24B-Instruct-2506"])
def test_a_follow_up_computes_only_its_own_message_and_the_prompts_stay_the_same(name, backend):
    plain, computed_again = without_pauses(name)
    assert all(plain.tokenizer.decode(tokens).count(b"OUTCOME") == 40 for tokens in computed_again)
    agent = Agent(name, backend)
    assert all(agent.is_only(computed, "QUESTION?") for computed in agent.follow_ups())
    assert agent.prompts == plain.prompts


@pytest.mark.parametrize("name", REWRITING)
def test_a_compaction_in_mid_run_computes_only_the_last_result_and_its_request(name):
    agent = Agent(name, hybrid)
    agent.items.append(user("QUESTION?"))
    for _ in range(3):
        agent.calls()
    agent.items.append(user("Summarize."))
    computed = agent.tokenizer.decode(agent.answers())
    assert computed.count(b"OUTCOME") == 20 and b"folder" not in computed


@pytest.mark.parametrize("name", ["json_calls", "Qwen3.5-4B", "openai-gpt-oss-120b"])
def test_a_call_is_prefilled_under_the_name_that_ran(name):
    for pauses in (False, True):
        agent = Agent(name, hybrid, pauses)
        agent.items.append(user("QUESTION?"))
        agent.calls("read")
        assert (b"folder" in agent.tokenizer.decode(agent.answers())) != pauses


@every_backend
def test_an_answer_that_comes_back_changed_is_all_that_is_computed_again(backend):
    agent = Agent("drops_reasoning", backend)
    agent.follow_ups()
    agent.items[-1:] = [assistant("Changed."), user("QUESTION?")]
    assert agent.tokenizer.decode(agent.answers()).partition(b"Changed.")[0] in b"<|im_start|>assistant\n"


def test_a_history_that_stays_as_it_is_gets_no_idle_prefill():
    agent, (plain, _) = Agent("json_calls", PagedBackend), without_pauses("json_calls")
    agent.follow_ups()
    assert agent.worker.model.backend.passes == plain.worker.model.backend.passes


@every_backend
def test_instructions_and_tools_alone_are_prefilled_for_their_own_tenant(backend):
    agent = Agent("drops_reasoning", backend)
    agent.worker.pause(agent.items, TOOLS, tenant="other")
    agent.items.append(user("QUESTION?"))
    assert agent.answers() == agent.prompts[0]

    agent = Agent("drops_reasoning", backend)
    agent.worker.pause(agent.items, TOOLS)
    agent.items.append(user("QUESTION?"))
    assert agent.is_only(agent.answers(), "QUESTION?")
