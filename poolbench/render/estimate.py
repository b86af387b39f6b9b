"""What a dry run says of a study's time, memory and disk."""

from collections.abc import Callable

from rich.filesize import decimal

from poolbench.render.blocks import Table, counted, listed
from poolbench.results.estimate import Estimate, Range

_UNITS = ((48 * 3600, 86_400, "days"), (90 * 60, 3600, "h"), (100, 60, "min"), (0, 1, "s"))
"""From how many seconds each is used, and its length."""


def estimate_table(estimate: Estimate) -> Table:
    rows = [["time", _span(estimate.seconds, _duration), f"on {counted(estimate.workers, 'worker')}"]]
    if estimate.memory:
        rows.append(["memory", _size(estimate.memory), "in all processes"])
    if estimate.gpu_memory:
        rows.append(["GPU memory", _size(estimate.gpu_memory), "on each"])
    rows.append(
        ["disk", _span(estimate.disk, _size), f"at its peak, beside {decimal(estimate.decoded)} of decoded data"]
    )
    ranged = [f"The range depends on {listed(estimate.open_ends)}"] if estimate.open_ends else []
    notes = [f"{note}." for note in [*ranged, *estimate.notes]]
    return Table("Estimated from a few timed steps", ["needs", "about", ""], rows, "lrl", notes=notes)


def _span(ends: Range, show: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(show, ends)))


def _duration(seconds: float) -> str:
    _, length, unit = next(each for each in _UNITS if seconds >= each[0])
    return f"{seconds / length:,.{int(length > 1 and seconds / length < 10)}f} {unit}"


def _size(count: float) -> str:
    return decimal(int(count))
