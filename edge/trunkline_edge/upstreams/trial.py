"""Tries an upstream's whole path for `trunkline doctor`: its login, its list of models, and a short turn."""

import asyncio
import difflib
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Literal

from trunkline_edge.core.errors import quoted
from trunkline_edge.upstreams.pool import Upstream
from trunkline_protos.conversation_pb2 import Conversation, Embedding, Input, Item, Message, Part, Sampling
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.errors import TrunklineError

# A verdict, and what it is about.
Finding = tuple[Literal["fine", "note", "fault"], str]

TURN_SECONDS = 60
# OpenAI refuses a lower limit.
_OUTPUT_TOKENS = 16
# A pattern may also match models that do not chat, such as those for speech.
_MAX_MATCHES_TRIED = 3
_DOES_NOT_CHAT = re.compile(r"not support chat|not a chat model|embedding model", re.IGNORECASE)


async def try_upstream(upstream: Upstream) -> AsyncIterator[Finding]:
    """Asks each model that is named but not on offer, and then others until one has answered."""
    await upstream.list.fetch()
    names = [name for name in upstream.names() if "embed" not in name.lower()]
    if error := upstream.list.error:
        # Some servers have no list, and serve all the same.
        if not names or (await _ask(upstream, names[0]))[0] == "fault":
            yield "fault", f"Its models cannot be listed. {error}"
        else:
            yield "note", f"{quoted(names[0])} is served, but its models cannot be listed. {error}"
        return
    if absence := upstream.absence():
        yield "fault", absence
        return
    for pattern in upstream.idle_patterns():
        yield "note", f"The pattern {quoted(pattern)} matches no model that it offers."
    doubtful = [name for name in names if not (facts := upstream.listed(name)) or facts.is_switched_off]
    for name in doubtful:
        verdict, text = await _ask(upstream, name)
        if upstream.listed(name) is None:
            # Some servers answer to any name, with whichever model is loaded.
            verdict = "fault" if verdict == "fault" else "note"
            text = f"It lists no model {quoted(name)}.{_suggestion(name, list(upstream.list.models))}\n{text}"
        yield verdict, text
    if others := [name for name in names if name not in doubtful]:
        yield await _ask_any(upstream, others[:_MAX_MATCHES_TRIED])
    elif not names:
        yield "fine", "It lists its models."


def _suggestion(name: str, listed: Sequence[str]) -> str:
    return "".join(f" Did you mean {quoted(near)}?" for near in difflib.get_close_matches(name, listed, n=1))


async def _ask_any(upstream: Upstream, names: Sequence[str]) -> Finding:
    faults: list[str] = []
    for name in names:
        verdict, text = await _ask(upstream, name)
        if verdict != "fault":
            return "note" if faults else verdict, "\n".join([*faults, text])
        faults.append(text)
    return "fault", "\n".join(faults)


async def _ask(upstream: Upstream, name: str) -> Finding:
    """A model that says that it does not chat is fine if it embeds."""
    question = Item(message=Message(parts=[Part(text="Say OK.")]))
    chat = Conversation(items=[question], sampling=Sampling(max_output_tokens=_OUTPUT_TOKENS))
    verdict, text = await _send(upstream, name, chat)
    if verdict == "fault" and _DOES_NOT_CHAT.search(text):
        embedding = Conversation(embedding=Embedding(inputs=[Input(text="OK")]))
        if (await _send(upstream, name, embedding))[0] == "fine":
            return "fine", f"{quoted(name)} makes embeddings."
    return verdict, text


async def _send(upstream: Upstream, name: str, conversation: Conversation) -> Finding:
    try:
        batches = (await upstream.model(name)).generate(GenerateRequest(conversation=conversation))
        async with asyncio.timeout(TURN_SECONDS), aclosing(batches):
            async for _ in batches:
                pass
    except TimeoutError:
        return "note", f"{quoted(name)} did not answer within {TURN_SECONDS} s. It may still be loading."
    except TrunklineError as error:
        return "fault", f"{quoted(name)} does not answer. {error}"
    return "fine", f"{quoted(name)} answers."
