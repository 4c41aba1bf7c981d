"""Refuses a prompt that leaves the model's context no room for an answer."""

from collections.abc import Sequence

from trunkline_runtime.errors import ContextOverflow


class PromptLimit:
    def __init__(self, context: int, pieces: Sequence[bytes]) -> None:
        self._context = context
        self._longest_piece = max(map(len, pieces))

    def check_characters(self, count: int) -> None:
        """Tokenizing is slow, so a prompt that is too long under any tokenization is refused without it."""
        self.check_tokens(count // self._longest_piece, is_lower_bound=True)

    def check_tokens(self, count: int, is_lower_bound: bool = False) -> None:
        if count >= self._context:
            raise ContextOverflow(
                f"The prompt has {'at least ' * is_lower_bound}{count} tokens, and the model's context holds "
                f"{self._context}, the answer included.",
                prompt_tokens=count,
                context=self._context,
                is_lower_bound=is_lower_bound,
            )
