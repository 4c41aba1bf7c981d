"""Compiles and caches the grammars of one model."""

import json
import logging
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import cachetools
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from trunkline_inference.grammar.custom_text import Unenforceable
from trunkline_inference.grammar.json_calls import JsonCallGrammar
from trunkline_inference.grammar.json_values import JsonValues, exact_json
from trunkline_inference.grammar.lark import ANYTHING, Rules, literal
from trunkline_inference.grammar.schemas import Schema
from trunkline_inference.grammar.tag_calls import TagCallGrammar
from trunkline_inference.prompt.rendering import Prompt
from trunkline_inference.syntax.calls import CallSyntax
from trunkline_inference.syntax.tag_calls import TagCalls
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_inference.syntax.words import CALL_CLOSE, THINK_CLOSE, THINK_OPEN
from trunkline_inference.tokenizer import Tokenizer
from trunkline_protos.conversation_pb2 import TOOL_KIND_CUSTOM, Conversation, OutputFormat, Tool, ToolChoice
from trunkline_runtime.errors import InvalidRequest

log = logging.getLogger(__name__)

# A small tool's takes about 150 KB. The cache grows only for a request whose tools would not fit.
_CACHED_GRAMMARS = 256


class CallGrammar(Protocol):
    """Lark expressions for one call syntax. Those of a tool run from the end of its name."""

    @property
    def opener(self) -> str: ...

    @property
    def any_name(self) -> str: ...

    @property
    def after_name(self) -> str:
        """How every tool's expression starts. No token reaches past it from inside the name."""

    def function(self, rules: Rules, schema: Schema, strict: bool) -> str: ...

    def custom(self, rules: Rules, tool: Tool) -> str: ...


@dataclass(frozen=True)
class TurnGrammars:
    """Matchers at their start, shared between turns: copy one before use. None leaves the model free."""

    # From the start of the output, and from the end of a call, up to the end of the next call's name.
    opening: LLMatcher | None
    between_calls: LLMatcher | None
    # From the start of a name to its end, where neither of those applies.
    any_name: LLMatcher
    # From the end of a name to the end of the call.
    tools: dict[str, LLMatcher]
    unknown_tool: LLMatcher


class _Vocabulary:
    """What llguidance reads of a tokenizer. To it a marker is its text, so either form fits a grammar."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.vocabulary
        self._tokenizer = tokenizer
        self.tokens = vocabulary.pieces
        self.special_token_ids = sorted(vocabulary.end_tokens)
        self.eos_token_id = self.special_token_ids[0]
        self.bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode())


class GrammarCompiler:
    """Safe to call from any thread."""

    def __init__(self, tokenizer: Tokenizer, syntax: CallSyntax) -> None:
        vocabulary = _Vocabulary(tokenizer)
        self.tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.special_token_ids)
        self._calls: CallGrammar = TagCallGrammar() if isinstance(syntax, TagCalls) else JsonCallGrammar()
        self._cache: cachetools.LRUCache[object, LLMatcher] = cachetools.LRUCache(_CACHED_GRAMMARS)
        self._lock = threading.Lock()
        self._any_name = self._compile(
            Rules().text(f"{self._calls.any_name} {self._calls.after_name} {ANYTHING}")
        )
        self._unknown_tool = self._tool(Tool(parameters_json="{}"))

    def for_turn(self, conversation: Conversation, prompt: Prompt, tools: ToolLookup) -> TurnGrammars:
        self._make_room(len(tools.tools))
        choice = conversation.tool_choice
        required = choice.mode == ToolChoice.MODE_REQUIRED
        opening = between_calls = None
        if required or conversation.HasField("output_format"):
            names = self._names(tools, choice) if required else self._calls.any_name if tools.tools else None
            answer = None if required else conversation.output_format
            opening = self._opening(prompt, names, answer)
            between_calls = self._between_calls(names) if names else None
        matchers = {
            name: self._cached(tool.SerializeToString(), lambda tool=tool: self._tool(tool))  # type: ignore[misc]
            for name, tool in tools.tools.items()
        }
        return TurnGrammars(opening, between_calls, self._any_name, matchers, self._unknown_tool)

    @staticmethod
    def _names(tools: ToolLookup, choice: ToolChoice) -> str:
        names = [name.name for name in choice.among] or list(tools.tools)
        if not names or not all(name in tools.tools for name in names):
            raise InvalidRequest("tool_choice requires a tool that is not among the tools.")
        patterns = tools.patterns(set(names))
        spellings = [*map(literal, names), *(f"/{pattern}/" for pattern in patterns)]
        # A pattern may also fit another tool's own name, which comes first.
        taken = (name for name in tools.tools.keys() - names if any(re.fullmatch(p, name) for p in patterns))
        others = "".join(f" & ~{literal(name)}" for name in sorted(taken))
        return f"({' | '.join(spellings)}){others}"

    def _call_start(self, rules: Rules, names: str) -> str:
        return f"{self._calls.opener} {rules.terminal(names)} {self._calls.after_name} {ANYTHING}"

    def _opening(self, prompt: Prompt, names: str | None, answer: OutputFormat | None) -> LLMatcher:
        def build() -> LLMatcher:
            rules = Rules()
            answers = [self._call_start(rules, names)] if names else []
            if answer is not None:
                answers.append(f"GAP? {_json_answer(rules, answer)} GAP?")
            thought = rules.lazy(f"{ANYTHING} {literal(THINK_CLOSE)}")
            answer_rule = rules.rule(*answers)
            # A call that is made before the reasoning closes may end the turn.
            unclosed = [rules.terminal(f"{ANYTHING} {literal(CALL_CLOSE)} GAP?")] if names else []
            start = rules.rule(f"{thought} {answer_rule}", *unclosed)
            if not prompt.starts_in_reasoning:
                start = (
                    f"{answer_rule} | GAP? {literal(THINK_OPEN)} {start}"
                    if prompt.may_reason
                    else answer_rule
                )
            try:
                matcher = self._compile(rules.text(start))
            except Unenforceable as error:
                subject = "tool_choice" if answer is None else "The output schema"
                raise InvalidRequest(f"{subject} cannot be enforced: {error}") from error
            _log_relaxed("The output schema", rules)
            return matcher

        schema = None if answer is None else answer.SerializeToString()
        return self._cached((prompt.starts_in_reasoning, prompt.may_reason, names, schema), build)

    def _between_calls(self, names: str) -> LLMatcher:
        rules = Rules()
        lark = rules.text(f"GAP? | {self._call_start(rules, names)}")
        return self._cached(lark, lambda: self._compile(lark))

    def _tool(self, tool: Tool) -> LLMatcher:
        """Enforces what it can: one awkward schema must not fail a request."""
        rules = Rules()
        try:
            if tool.kind == TOOL_KIND_CUSTOM:
                call = self._calls.custom(rules, tool)
            else:
                call = self._calls.function(rules, json.loads(tool.parameters_json), tool.strict)
            matcher = self._compile(rules.text(f"{call} GAP?"))
        except (Unenforceable, RecursionError) as error:
            log.warning("Tool %r: its schema or grammar is not enforced: %r", tool.name.name, str(error))
            return self._tool(Tool(kind=tool.kind, parameters_json="{}"))
        _log_relaxed(f"Tool {tool.name.name!r}", rules)
        return matcher

    def _compile(self, lark: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise Unenforceable(matcher.get_error().partition("\n")[0])
        return matcher

    def _make_room(self, num_tools: int) -> None:
        with self._lock:
            if 2 * num_tools > self._cache.maxsize:
                kept, self._cache = self._cache, cachetools.LRUCache(2 * num_tools)
                self._cache.update(kept)

    def _cached(self, key: object, build: Callable[[], LLMatcher]) -> LLMatcher:
        with self._lock:
            matcher = self._cache.get(key)
        if matcher is None:
            matcher = build()
            with self._lock:
                self._cache[key] = matcher
        return matcher


def _json_answer(rules: Rules, answer: OutputFormat) -> str:
    schema = json.loads(answer.schema_json)
    return rules.rule(exact_json(schema)) if answer.strict else JsonValues(rules, schema).value(schema)


def _log_relaxed(subject: str, rules: Rules) -> None:
    if rules.relaxed:
        log.info("%s: the grammar does not enforce %s.", subject, ", ".join(dict.fromkeys(rules.relaxed)))
