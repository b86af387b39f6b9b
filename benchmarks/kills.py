"""Kills a running study at random moments, and checks that nothing is lost and no number changes.

Usage: python benchmarks/kills.py [KILLS]. Whenever the study gets to its end it is compared with an unbroken run,
and started again in an empty store.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import poolbench

RECIPE = {
    "dataset": "digits",
    "architecture": {"name": "lenet5", "dropout": 0.1},
    "operators": ["alpha", "stochastic"],
    "baselines": ["max"],
    "seeds": 16,
    "split": {"subset": 300},
    "augment": {"shift": 0.1},
    "training": {"epochs": 8, "schedule": "plateau", "early_stopping": 3},
    "execution": {"checkpoint_seconds": 0},
}
STORE = Path(".poolbench")


def start() -> subprocess.Popen[str]:
    words = [sys.executable, "-m", "poolbench", "run", "study.yaml", "--out", "out"]
    return subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish() -> list[object]:
    """Let the study end, and return its numbers."""
    process = start()
    messages = process.communicate()[1]
    assert process.returncode == 0, messages
    assert "damaged" not in messages, messages
    trials = poolbench.load_report("out").trials
    shutil.rmtree(STORE)
    return [(t.label, t.seed, t.metrics | {"seconds": 0}, t.history, t.confusion) for t in trials]


def records() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in STORE.glob("trials/*.json")}


def kill_once(number: int, delay: float, in_training: bool) -> None:
    """`delay` counts from the start, or from the first checkpoint written."""
    activity = STORE / "checkpoints"
    stamp = activity.exists() and activity.stat().st_mtime_ns
    before, process = records(), start()
    while in_training and process.poll() is None and stamp == (activity.exists() and activity.stat().st_mtime_ns):
        time.sleep(0.01)
    time.sleep(delay)
    workers = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.send_signal(number)
    messages = process.communicate(timeout=30)[1]  # ends only when every worker has closed the pipe too
    assert "damaged" not in messages, messages
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, timeout=1)[1])
    assert before.items() <= records().items(), "a stored trial was lost or changed"


def main(kills: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or, as a background job, children would ignore it
    Path("study.yaml").write_text(json.dumps(RECIPE), encoding="utf-8")
    expected, chance, sent, endings = finish(), random.Random(0), Counter[str](), 0
    for kill in range(1, kills + 1):
        number = chance.choice([signal.SIGKILL] * 8 + [signal.SIGTERM, signal.SIGINT])
        in_training = chance.random() < 0.7
        kill_once(number, chance.uniform(0, 0.7 if in_training else 4), in_training)
        sent[number.name] += 1
        if len(records()) > len(expected) - 6 or kill == kills:
            assert finish() == expected, "the numbers changed"
            endings += 1
            print(f"{kill} kills, {endings} endings equal to the unbroken run", file=sys.stderr)
    print(f"{dict(sent)}: nothing lost, and all {endings} endings equal the unbroken run")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
