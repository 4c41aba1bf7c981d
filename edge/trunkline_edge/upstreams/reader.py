"""What the readers of both formats share: merging deltas, sifting the text and delivering calls."""

import json
from collections.abc import Iterable, Sequence

from trunkline_edge.core.call_identity import canonical_arguments
from trunkline_edge.upstreams.failures import BrokenAnswer
from trunkline_edge.upstreams.inline_reasoning import InlineReasoning
from trunkline_edge.upstreams.joined_arguments import is_json_object, separated
from trunkline_edge.upstreams.leak_filter import LeakFilter, bare_name
from trunkline_edge.upstreams.wire import MAX_CALLS, TokenLogprob, UpstreamRequestSpec
from trunkline_protos.conversation_pb2 import Event, Finish, Logprobs, ToolChoice, Usage, WrittenCall


def _is_cut_short(arguments: str) -> bool:
    """Whether it opens a JSON object that it never closes. Other faults are for the toolbroker to repair."""
    if not arguments.lstrip().startswith("{"):
        return False
    try:
        json.loads(arguments, strict=False)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return False
        is_open = error.msg.startswith("Unterminated string") or error.pos >= len(arguments.rstrip())
        return is_open or "}" not in arguments[error.pos :]
    except (ValueError, RecursionError):
        pass
    return False


def _token(logprob: TokenLogprob, top: Sequence[Logprobs.Token] = ()) -> Logprobs.Token:
    piece = bytes(byte % 256 for byte in logprob.piece) if logprob.piece else logprob.token.encode()
    # JSON has no minus infinity, so llama.cpp writes null. This is OpenAI's stand-in.
    return Logprobs.Token(piece=piece, logprob=-9999 if logprob.logprob is None else logprob.logprob, top=top)


class Reader:
    """Turns the payloads of one answer into events. Raises UpstreamError and BrokenAnswer."""

    def __init__(self, spec: UpstreamRequestSpec, merges_deltas: bool = True) -> None:
        # The model has stopped, though its usage may still follow.
        self.has_stopped = False
        # The stream has ended.
        self.has_ended = False
        self._spec = spec
        self._merges_deltas = merges_deltas
        self._finish = Finish()
        self._events: list[Event] = []
        self._kind = ""
        self._deltas: list[str] = []
        self._calls_by_id: dict[str, set[tuple[str, str]]] = {}
        self._num_calls = 0
        # The names of the tools in the calls that were delivered, and in those that were left in the text.
        self._called: set[str] = set()
        self._leaked: set[str] = set()
        self._reasoning: list[str] = []
        self._held_logprobs: list[Logprobs.Token] = []
        self._begin_text()

    @property
    def usage(self) -> Usage:
        """What the upstream has counted so far."""
        return self._finish.usage

    def read(self, payloads: Sequence[bytes]) -> None:
        for payload in payloads:
            if not self.has_ended:
                self._read(payload)

    def take(self) -> list[Event]:
        self._merge()
        events, self._events = self._events, []
        return events

    def finish(self) -> Finish:
        """Returns how the turn finished. Call it once the body has ended, then `take` the held events."""
        if not self.has_stopped:
            raise BrokenAnswer("ended its stream before the answer was finished")
        self._end_text()
        self._release()
        if self._leaked - self._called or (not self._called and self._reasoning_ends_in_a_call()):
            self._break_call()
        elif self._leaked:
            self._finish.repairs.append("repeated_call")
        finish, limit = self._finish, self._spec.max_output_tokens
        usage, context = finish.usage, self._spec.facts.context
        is_at_limit = limit is not None and usage.output_tokens >= limit
        if finish.reason == Finish.REASON_BROKEN_CALL and is_at_limit:
            finish.reason = Finish.REASON_MAX_OUTPUT_TOKENS
        # Servers say "length" for a full context too, but only that is cured by compacting.
        is_full = context is not None and usage.input_tokens + usage.output_tokens >= context - 1
        if finish.reason == Finish.REASON_MAX_OUTPUT_TOKENS and is_full and not is_at_limit:
            finish.reason = Finish.REASON_CONTEXT_FULL
        return finish

    def _read(self, payload: bytes) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        """Emits what the format holds back until the answer's end."""

    def _begin_text(self) -> None:
        conversation = self._spec.conversation
        may_call = conversation.tools and conversation.tool_choice.mode != ToolChoice.MODE_NONE
        self._leaks = LeakFilter(conversation) if may_call else None
        self._inline = InlineReasoning()

    def _add_text(self, text: str) -> None:
        if self._inline.is_past:
            self._add_answer(text)
        else:
            self._add_pieces(self._inline.read(text))

    def _add_pieces(self, pieces: Iterable[tuple[str, str]]) -> None:
        for opener, text in pieces:
            if opener:
                self._add_inline_reasoning(opener, text)
            else:
                self._add_answer(text)

    def _add_inline_reasoning(self, opener: str, text: str) -> None:
        if "inline_reasoning" not in self._finish.repairs:
            self._finish.repairs.append("inline_reasoning")
        self._held_logprobs.clear()
        self._delta("reasoning", text)

    def _add_answer(self, text: str) -> None:
        self._delta("text", text)

    def _end_text(self) -> None:
        """Releases what was held back of a message that has ended."""
        self._add_pieces(self._inline.end())
        self._merge()
        if self._leaks and (text := self._leaks.read("", is_last=True)):
            self._events.append(Event(text=text))
        if self._leaks and self._leaks.leaked_name:
            self._leaked.add(bare_name(self._leaks.leaked_name))
            self._held_logprobs.clear()
        self._release_logprobs()
        self._begin_text()

    def _reasoning_ends_in_a_call(self) -> bool:
        """Servers look for calls only after the reasoning, and a model may write one within it."""
        reasoning = "".join(self._reasoning).rstrip()
        if self._leaks is None or not reasoning.endswith(">"):
            return False
        leaks = LeakFilter(self._spec.conversation)
        leaks.read(reasoning, is_last=True)
        return bool(leaks.leaked_name)

    def _delta(self, kind: str, text: str) -> None:
        if kind != self._kind or not self._merges_deltas:
            self._merge()
            self._kind = kind
        self._deltas.append(text)

    def _merge(self) -> None:
        if not self._deltas:
            return
        text, self._deltas = "".join(self._deltas), []
        if self._kind != "text":
            self._reasoning.append(text)
            self._events.append(Event(reasoning=text))
        elif shown := self._leaks.read(text) if self._leaks else text:
            self._events.append(Event(text=shown))

    def _emit(self, event: Event) -> None:
        self._merge()
        self._events.append(event)

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> None:
        """Emits log probabilities after their text. Those of reasoning in the text are dropped."""
        self._merge()
        if self._inline.is_within_block:
            return
        self._held_logprobs += [
            _token(logprob, [_token(top) for top in logprob.top_logprobs or ()]) for logprob in logprobs
        ]
        if not (self._inline.tail or (self._leaks and self._leaks.is_holding)):
            self._release_logprobs()

    def _release_logprobs(self) -> None:
        if self._held_logprobs:
            self._emit(Event(logprobs=Logprobs(tokens=self._held_logprobs)))
            self._held_logprobs = []

    def _deliver(self, call: WrittenCall, finished_normally: bool) -> None:
        """Emits a call, or each of the calls whose arguments were joined in it."""
        parts = separated(call.arguments)
        if parts != [call.arguments]:
            self._finish.repairs.append("joined_pieces")
        for arguments in map(self._spec.declared_arguments, parts):
            self._deliver_one(
                WrittenCall(name=call.name, arguments=arguments, call_id=call.call_id), finished_normally
            )

    def _deliver_one(self, call: WrittenCall, finished_normally: bool) -> None:
        """Emits a call unless it was cut off. Without a normal finish reason, its JSON must be complete."""
        is_whole = not _is_cut_short(call.arguments) if finished_normally else is_json_object(call.arguments)
        if not (is_whole and call.name):
            return self._break_call()
        if self._num_calls and self._spec.conversation.tool_choice.single_call:
            return None
        call.arguments = call.arguments if call.arguments.strip() else "{}"
        if call.call_id:
            # Some servers give one id to different calls, so the id alone does not make a repeat.
            earlier = self._calls_by_id.setdefault(call.call_id, set())
            if (identity := (call.name, canonical_arguments(call.arguments))) in earlier:
                return self._finish.repairs.append("repeated_call")
            call.call_id = "" if earlier else call.call_id
            earlier.add(identity)
        if self._num_calls >= MAX_CALLS:
            raise BrokenAnswer(f"sent more than {MAX_CALLS} calls in one answer")
        self._num_calls += 1
        self._called.add(bare_name(call.name))
        return self._emit(Event(call=call))

    def _break_call(self) -> None:
        if self._finish.reason == Finish.REASON_STOP:
            self._finish.reason = Finish.REASON_BROKEN_CALL
