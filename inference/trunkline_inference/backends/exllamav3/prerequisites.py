"""What this engine needs of a machine, checked before any model is downloaded."""

from trunkline_inference.backends.cuda import prerequisites
from trunkline_inference.backends.exllamav3.extension import EXTENSION


def missing() -> list[str]:
    """One sentence for each thing that is lacking, with how to mend it."""
    return prerequisites.missing(EXTENSION, also=["marisa_trie"])
