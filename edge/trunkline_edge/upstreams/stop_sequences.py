"""Ends an answer at a stop sequence, for the upstreams that take none."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from trunkline_protos.conversation_pb2 import Event, Finish

_Batches = AsyncGenerator[list[Event], None]


async def until_stop(batches: _Batches, stops: Sequence[str]) -> _Batches:
    """Passes events on until their text holds a stop sequence, and then closes the upstream's answer."""
    pattern = re.compile("|".join(map(re.escape, stops)))
    # The end of the text, which the next delta may complete to a stop sequence.
    held, max_held = "", max(map(len, stops)) - 1
    async with aclosing(batches):
        async for batch in batches:
            passed: list[Event] = []
            for event in batch:
                if event.WhichOneof("kind") in ("logprobs", "annotation_json"):
                    passed.append(event)
                    continue
                text = held + event.text
                if match := pattern.search(text):
                    # The upstream's usage is known only if its answer has ended by now.
                    finish = Finish(stop_sequence=match[0], usage=batch[-1].finish.usage)
                    yield [*passed, *_text(text[: match.start()]), Event(finish=finish)]
                    return
                is_text = event.HasField("text")
                end = max(len(text) - max_held, 0) if is_text else len(text)
                passed += _text(text[:end]) + ([] if is_text else [event])
                held = text[end:]
            if passed:
                yield passed


def _text(text: str) -> list[Event]:
    return [Event(text=text)] if text else []
