"""Compares a dry run's estimates with the real run: python benchmarks/estimates.py [ROW...]."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from studies import CPU_STUDIES, arrays, recipe
from tabulate import tabulate

COMMAND = [sys.executable, "-m", "poolbench", "run", "recipe.yaml", "--device", "cpu", "--out", "out"]


def real_run(folder: Path) -> tuple[float, int]:
    """Its seconds, and the most memory that its processes held, counting shared pages once."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(COMMAND, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        with suppress(psutil.TimeoutExpired):
            process.wait(2)
    return time.perf_counter() - start, peak


def compare(name: str) -> list[object]:
    with tempfile.TemporaryDirectory() as temporary:
        folder, study = Path(temporary), CPU_STUDIES[name]
        os.environ["POOLBENCH_CACHE"] = str(folder / "cache")
        np.savez(data := folder / "data.npz", allow_pickle=False, **arrays(study))
        (folder / "recipe.yaml").write_text(json.dumps(recipe(study, data)), encoding="utf-8")
        start = time.perf_counter()
        shown = subprocess.check_output([*COMMAND, "--dry-run"], cwd=folder, encoding="utf-8")
        dry_seconds = time.perf_counter() - start
        said = dict(re.findall(r"(?m)^(time|memory|disk) +(.*?)  ", shown))
        seconds, memory = real_run(folder)
        disk = sum(file.stat().st_size for part in (".poolbench", "out") for file in (folder / part).rglob("*.*"))
    figures = said["time"], f"{seconds:.0f} s", said["memory"], f"{memory / 1e9:.1f} GB", said["disk"]
    return [name, f"{dry_seconds:.0f} s", *figures, f"{disk / 1e6:.1f} MB"]


if __name__ == "__main__":
    headers = ["row", "dry run", "time", "real", "memory", "real", "disk", "left after the run"]
    print(tabulate(map(compare, sys.argv[1:] or ["headline", "simple-cnn"]), headers, "github"))
