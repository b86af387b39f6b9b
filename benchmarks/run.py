"""Prints every speed target beside what is measured now. Run nothing else on the machine meanwhile.

POOLBENCH_DATA should hold cifar10.npz, MNIST/raw and skin. If it is not set, the studies train on noise.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence

from rates import matrix_rate, operations
from studies import CPU_STUDIES, GPU_STUDIES, Study
from tabulate import tabulate
from timing import HERE, WAYS, Timing, time_way

from poolbench.training.devices import hardware
from poolbench.workers.process import ENVIRONMENT

STUDIES = CPU_STUDIES | GPU_STUDIES
ALONE = ["top-k", "heads", "operators"]
HEADERS = ["study", *(f"{way} s" for way in WAYS), "over tuned", "over usual", "matrix rate", "accuracy %"]


def left(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def ratio(ours: Timing | None, theirs: Sequence[Timing], target: float | None) -> str:
    if not (ours and theirs):
        return ""
    found = min(each.seconds for each in theirs) / ours.seconds
    return f"{found:.2f}×" + (f" ({'meets' if found >= target else 'misses'} {target:g})" if target else "")


def row(name: str, study: Study, ways: Sequence[str], deadline: float | None) -> list[str]:
    timings, cells = dict[str, Timing](), dict.fromkeys(WAYS, "")
    for way in (way for way in ways if study.compiler or way != "tuned-compiled"):
        try:
            timings[way] = timing = time_way(way, study, left(deadline))
            cells[way] = f"{'≈' * timing.scaled}{timing.seconds:.1f}"
        except subprocess.SubprocessError as error:
            cells[way] = "out of time" if isinstance(error, subprocess.TimeoutExpired) else "failed"
        print(f"{name}, {way}: {cells[way]}", file=sys.stderr, flush=True)
    ours, (tuned, usual) = (
        timings.get("poolbench"),
        ([t for w, t in timings.items() if k in w] for k in ("tuned", "usual")),
    )
    share = f"{operations(study) / ours.seconds / matrix_rate():.0%}" if ours and study.device == "cpu" else ""
    accuracies = " / ".join(f"{100 * each.accuracy:.0f}" for each in timings.values() if not each.scaled)
    ratios = ratio(ours, tuned, study.over_tuned), ratio(ours, usual, study.over_usual)
    return [name, *cells.values(), *ratios, share, accuracies if "POOLBENCH_DATA" in os.environ else "noise"]


def report(rows: Sequence[str], ways: Sequence[str], device: str, deadline: float | None = None) -> bool:
    """Returns whether everything ran to its end. A missed target is a result, and no failure."""
    print(hardware(device), f"({matrix_rate() / 1e9:.0f} GFLOP/s)" * (device == "cpu"), end="\n\n", flush=True)
    table = [row(name, STUDIES[name], ways, deadline) for name in rows if name in STUDIES]
    if table:
        print(tabulate(table, HEADERS, "github", disable_numparse=True), end="\n\n", flush=True)
    whole = not any(cell in ("failed", "out of time") for cells in table for cell in cells)
    for name in (name for name in rows if name in ALONE):
        command = [sys.executable, str(HERE / "alone.py"), name, device]
        whole &= finishes(command, deadline, ENVIRONMENT)
    return whole


def finishes(command: list[str], deadline: float | None, environment: dict[str, str] | None = None) -> bool:
    try:
        return not subprocess.call(command, env=os.environ | (environment or {}), timeout=left(deadline))
    except subprocess.TimeoutExpired:
        print(f"Out of time: {' '.join(command[1:])}", flush=True)
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join([*CPU_STUDIES, *ALONE])}; by default all")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - {*CPU_STUDIES, *ALONE}:
        parser.error(f"no row {', '.join(unknown)}")
    sys.exit(not report(arguments.rows or [*CPU_STUDIES, *ALONE], arguments.ways, "cpu"))
