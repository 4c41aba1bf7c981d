"""The errors that reach a user. Each message names its cause.

TrunklineError
├── StartupError      a command cannot start
├── InvalidRequest    the request can never work
├── ContextOverflow   the conversation does not fit the model's context
├── UnknownToolSet    the toolbroker must be sent the offer again
├── Overloaded        the queue is full; retry soon
└── Unavailable       a service is down or broke; retry
    └── Draining      it refused the call unread, since it is shutting down
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class TrunklineError(Exception):
    pass


class StartupError(TrunklineError):
    pass


class InvalidRequest(TrunklineError):
    pass


class ContextOverflow(TrunklineError):
    """The sizes are in tokens, and None where the server that refused the prompt did not give them.

    With `is_lower_bound`, the prompt was not tokenized, and has at least `prompt_tokens`.
    """

    def __init__(
        self,
        message: str,
        *,
        prompt_tokens: int | None = None,
        context: int | None = None,
        is_lower_bound: int = False,
    ) -> None:
        super().__init__(message)
        self.is_lower_bound = bool(is_lower_bound)
        self.prompt_tokens = prompt_tokens
        self.context = context


class UnknownToolSet(TrunklineError):
    pass


class Overloaded(TrunklineError):
    pass


class Unavailable(TrunklineError):
    pass


class Draining(Unavailable):
    pass


def map_naming_all_errors(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Tries every item, and then raises one StartupError with the messages of all that failed."""
    results, messages = [], []
    for item in items:
        try:
            results.append(function(item))
        except StartupError as error:
            messages.append(str(error))
    if messages:
        raise StartupError("\n".join(messages))
    return results
