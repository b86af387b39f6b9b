"""How comparing and reporting grow with the number of trials.

One small study is trained; the large reports repeat its trials over more settings and seeds.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

import poolbench

SEEDS = 20
RECIPE = {"dataset": "digits", "architecture": "lenet5", "operators": ["alpha"], "seeds": 3, "training": {"epochs": 2}}


def seconds(*words: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "poolbench", *words], check=True, capture_output=True)
    return time.perf_counter() - start


def enlarge(report: poolbench.Report, settings: int) -> poolbench.Report:
    names = [f"digits lenet5 copy={number}" for number in range(settings)]
    trials = [
        trial.model_copy(update={"setting": name, "seed": seed, "preview": None if seed else trial.preview})
        for name in names
        for seed in range(SEEDS)
        for trial in report.trials
        if trial.seed == seed % 3
    ]
    copies = [report.settings[0].model_copy(update={"name": name}) for name in names]
    return report.model_copy(update={"settings": copies, "trials": trials, "seeds": list(range(SEEDS))})


def main() -> None:
    Path("study.yaml").write_text(json.dumps(RECIPE), encoding="utf-8")
    small = poolbench.run("study.yaml", out="results/study", quiet=True)
    stored = seconds("run", "study.yaml"), seconds("run", "study.yaml", "--set", "baselines=[avg, max]")
    print(f"--help {seconds('--help'):.2f} s; compare {seconds('compare', 'results/study'):.2f} s")
    print(f"a stored study {stored[0]:.1f} s; with a changed report, which is drawn again, {stored[1]:.1f} s")
    rows = []
    for settings in (10, 100):
        large = enlarge(small, settings)
        Path("report.json").write_text(large.model_dump_json(), encoding="utf-8")
        times = [
            seconds("compare", "report.json"),
            seconds("report", "report.json", "--format", "html", "--output", "page.html"),
        ]
        rows.append([len(large.trials), *times, Path("page.html").stat().st_size / 1e6])
    print(tabulate(rows, ["trials", "compare, s", "HTML, s", "HTML, MB"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
