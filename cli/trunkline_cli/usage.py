"""`trunkline usage`: requests, tokens and cost by day, key and model, as a running edge reports them."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from trunkline_cli import edge_client
from trunkline_cli.printing import harmless, print_table, say
from trunkline_edge.admin.usage_report import UsageReport
from trunkline_edge.telemetry.ledger import UsageRow
from trunkline_runtime.config import Config
from trunkline_runtime.key_file import Budget

_GROUPS = ("day", "key", "model")
_FIGURES = ("REQUESTS", "FAILED", "INPUT", "CACHED", "CACHE WRITES", "OUTPUT", "COST")


def show_usage(url: str, config: Config, num_days: int, by: str | None, *, as_json: bool) -> None:
    report = edge_client.call(url, f"/usage?days={num_days}", UsageReport, config)
    if as_json:
        say(msgspec.json.format(msgspec.json.encode(report)).decode())
        return
    whose = "all keys" if report.is_owner else f"the key {harmless(report.key)}"
    period = "today" if num_days == 1 else f"in the last {num_days} days"
    say(f"{'Usage' if report.rows else 'No usage'} of {whose} {period} (UTC).")
    if report.rows:
        _print_rows(report.rows, [by] if by else _GROUPS)
    for each in report.budgets:
        budget = Budget(each.dollars, each.per)
        say(f"The key {harmless(each.key)} has spent {_dollars(each.spent)} of {budget}.")


def _print_rows(rows: Sequence[UsageRow], by: Sequence[str]) -> None:
    groups: dict[tuple[str, ...], list[UsageRow]] = defaultdict(list)
    for row in rows:
        groups[tuple(harmless(getattr(row, name)) for name in by)].append(row)
    lines = [(*names, *_figures(groups[names])) for names in sorted(groups)]
    total = ("Total", *[""] * (len(by) - 1), *_figures(rows))
    print_table((*map(str.upper, by), *_FIGURES), [*lines, total], num_figures=len(_FIGURES))
    say()
    if num_estimated := sum(row.estimated for row in rows):
        say(f"Answers whose tokens are estimated, since no count came: {num_estimated}.")


def _figures(rows: Sequence[UsageRow]) -> tuple[str, ...]:
    def total(name: str) -> int:
        return sum(getattr(row, name) for row in rows)

    costs = [row.cost for row in rows if row.cost is not None]
    return (
        *(f"{total(name):,}" for name in ("requests", "failed", "input_tokens")),
        f"{total('cached_tokens') / total('input_tokens'):.0%}" if total("input_tokens") else "-",
        *(f"{total(name):,}" for name in ("cache_write_tokens", "output_tokens")),
        _dollars(sum(costs)) if costs else "-",
    )


def _dollars(amount: float) -> str:
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"
