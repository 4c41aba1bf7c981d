"""How much an unused KV cache entry is still worth, which orders evictions and limits idle prefill."""

import enum
import time

from trunkline_inference.core.sequence import Outlook

# For this long after a turn, a retry or a follow-up is expected. A build or an approval may take longer.
EXPECTED_SECONDS = 300
RESULT_SECONDS = 3600


class Worth(enum.IntEnum):
    STALE = 0  # old, or its conversation has gone on without it
    FORECAST = 1
    NEEDED = 2


def worth_of(outlook: Outlook, used_at: float) -> Worth:
    seconds = RESULT_SECONDS if outlook.awaits_result else EXPECTED_SECONDS
    if outlook.is_superseded or time.time() - used_at > seconds:
        return Worth.STALE
    return Worth.FORECAST if outlook.is_forecast else Worth.NEEDED
