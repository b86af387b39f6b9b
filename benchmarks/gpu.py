"""Checks and times poolbench on a GPU, and stops after 9 minutes. It exits with 1 if any part did not pass.

The most important parts come first, and each prints its results as they come. It needs pytest, pytest-xdist and
hypothesis, and works from a checkout. With POOLBENCH_DATA set, it also trains speedrun-cnn on CIFAR-10.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from run import finishes, report
from timing import HERE

from poolbench.workers.process import ENVIRONMENT

SECONDS = 9 * 60 - 10
Part = Callable[[float], bool]
"""Takes its deadline, and returns whether it ran to its end."""


def python(*words: object) -> Part:
    return partial(finishes, [sys.executable, "-u", *map(str, words)], environment=ENVIRONMENT)


def row(name: str) -> Part:
    return partial(report, [name], ["poolbench", "tuned-eager", "usual"], "cuda")


def speedrun(data: Path, deadline: float) -> bool:
    changes = [f"--set=dataset={{name: npz, path: '{(data / 'cifar10.npz').resolve()}'}}", "--set=seeds=1"]
    with tempfile.TemporaryDirectory() as folder:
        options = ["--device=cuda", f"--out={folder}", f"--store={folder}", *changes]
        return python("-m", "poolbench", "run", "five-operators-on-speedrun-cnn", *options)(deadline)


def parts() -> dict[str, tuple[Part, float]]:
    """Each with the most seconds that it may take, so that one that hangs leaves time for the others."""
    tests = [HERE.parent / "tests" / "fast" / folder for folder in ("cuda", "kernels")]
    found = {
        "The checks": (python("-m", "pytest", "-v", "-n", 6, "-k", "cuda", *tests), 150.0),
        "The headline study": (row("gpu-headline"), 150),
        "The audit's share of it": (python(HERE / "audit.py", "gpu-headline"), 90),
        "Heads on a frozen backbone": (python(HERE / "frozen_backbone.py", "noise", "study", "--device=cuda"), 120),
        "A wide network": (row("gpu-enhanced-cnn"), 120),
        "Top-K alone": (row("top-k"), 90),
    }
    if data := os.environ.get("POOLBENCH_DATA"):
        found["speedrun-cnn"] = partial(speedrun, Path(data)), SECONDS
    return found


def main() -> bool:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here")
    start, unfinished = time.monotonic(), []
    for name, (part, seconds) in parts().items():
        print(f"\n## {name}, from {(now := time.monotonic()) - start:.0f} s\n", flush=True)
        if now >= start + SECONDS or not part(min(now + seconds, start + SECONDS)):
            unfinished.append(name)
            print(f"{name}: failed, or ran out of time", flush=True)
    print(f"Not passed: {'; '.join(unfinished)}" if unfinished else "All passed", flush=True)
    return not unfinished


if __name__ == "__main__":
    sys.exit(not main())
