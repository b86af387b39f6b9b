"""Runs the GPU checks, then the GPU benchmark, and stops after 8 minutes. It exits with 1 if any part did not pass.

It needs pytest, pytest-xdist and hypothesis, and works from a checkout. With POOLBENCH_DATA set, it also trains
speedrun-cnn on CIFAR-10.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from run import finishes, report
from studies import GPU_STUDIES
from timing import HERE

SECONDS = 8 * 60 - 10
CHECK_SECONDS = 180


def main() -> bool:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here")
    start, tests = time.monotonic(), [str(HERE.parent / "tests" / "fast" / folder) for folder in ("cuda", "kernels")]
    passed = finishes([sys.executable, "-m", "pytest", "-q", "-n", "6", "-k", "cuda", *tests], start + CHECK_SECONDS)
    passed &= report([*GPU_STUDIES, "top-k"], ["poolbench", "tuned-eager", "usual"], "cuda", start + SECONDS)
    if data := os.environ.get("POOLBENCH_DATA"):
        changes = [f"dataset={{name: npz, path: '{Path(data, 'cifar10.npz').resolve()}'}}", "seeds=1"]
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "poolbench", "run", "five-operators-on-speedrun-cnn", "--device", "cuda"]
            options = [f"--out={folder}", f"--store={folder}", *(f"--set={change}" for change in changes)]
            passed &= finishes([*command, *options], start + SECONDS)
    print(f"{'All passed' if passed else 'Not all passed'}, in {time.monotonic() - start:.0f} s")
    return passed


if __name__ == "__main__":
    sys.exit(not main())
