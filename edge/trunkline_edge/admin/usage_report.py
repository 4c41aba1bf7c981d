"""The answer of `/usage`, which `trunkline usage` reads too."""

from datetime import date

import msgspec

from trunkline_edge.telemetry.ledger import UsageRow
from trunkline_runtime.key_file import Period


class BudgetUse(msgspec.Struct):
    key: str
    dollars: float
    per: Period
    spent: float


class UsageReport(msgspec.Struct):
    today: date
    # The key that asked.
    key: str
    is_owner: bool
    rows: list[UsageRow]
    budgets: list[BudgetUse]
