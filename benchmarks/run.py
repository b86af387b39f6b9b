"""Times studies three ways, side by side, each as a whole process with cold caches.

Usage: python benchmarks/run.py [STUDY ...] [--ways WAY ...]. POOLBENCH_DATA must hold cifar10.npz and MNIST/raw.
Run nothing else on the machine meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from studies import STUDIES, arrays, recipe
from tabulate import tabulate

HERE = Path(__file__).parent
WAYS = ["poolbench", "tuned-eager", "tuned-compiled", "usual"]
CACHES = ["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "POOLBENCH_CACHE"]


class Timing(NamedTuple):
    seconds: float
    accuracy: float
    """The mean over all trials."""
    memory: int
    """The most that any one process held, sampled every half second."""


def command(way: str, study: str, data: Path) -> list[str]:
    if way == "poolbench":
        (data.parent / "recipe.yaml").write_text(json.dumps(recipe(STUDIES[study], data)))
        return ["-m", "poolbench", "run", str(data.parent / "recipe.yaml"), "--out", "out"]
    script, _, mode = way.partition("-")
    return [str(HERE / f"{script}.py"), study, str(data), mode]


def time_way(way: str, study: str, data: Path) -> Timing:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        cold = os.environ | dict.fromkeys(CACHES, folder)
        start, memory = time.perf_counter(), 0
        process = subprocess.Popen([sys.executable, *command(way, study, data)], cwd=folder, env=cold, stdout=output)
        while process.poll() is None:
            with suppress(subprocess.TimeoutExpired, psutil.NoSuchProcess):
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
                memory = max(memory, *(each.memory_info().rss for each in family))
                process.wait(0.5)
        seconds = time.perf_counter() - start
        if process.returncode:
            sys.exit(f"{way} failed on {study}")
        output.seek(0)
        if way == "poolbench":
            trials = json.loads(Path(folder, "out", "report.json").read_bytes())["trials"]
            return Timing(seconds, statistics.mean(trial["metrics"]["accuracy"] for trial in trials), memory)
        return Timing(seconds, statistics.mean(json.load(output)), memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=["headline"], help=f"any of {', '.join(STUDIES)}")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    arguments = parser.parse_args()
    for study in arguments.studies:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "data.npz")
            np.savez(data, allow_pickle=False, **arrays(STUDIES[study]))
            timings = {}
            for way in arguments.ways:
                timings[way] = time_way(way, study, data)
                print(f"{study}, {way}: {timings[way]}", file=sys.stderr)
        ours = timings[arguments.ways[0]].seconds
        rows = [
            [way, each.seconds, each.seconds / ours, 100 * each.accuracy, each.memory / 1e9]
            for way, each in timings.items()
        ]
        headers = [study, "seconds", f"over {arguments.ways[0]}", "mean accuracy %", "largest process, GB"]
        print(tabulate(rows, headers, "github", floatfmt=["", ".1f", ".2f", ".2f", ".2f"]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
