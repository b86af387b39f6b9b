"""How the time and memory of decoding and splitting grow with the number of images.

Usage: python benchmarks/data.py [IMAGES...]. Writes drawn PNGs of 32×32 in 10 classes, with a table that gives four
images to each patient. Each size is measured in a process of its own.
"""

import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

from poolbench.datasets.cache import prepare
from poolbench.datasets.image_folder import ImageFolder
from poolbench.datasets.splits import Split, draw


def write(folder: Path, images: int) -> None:
    random, rows = np.random.default_rng(0), ["image,patient_id,label"]
    (folder / "images").mkdir()
    for number in range(images):
        Image.fromarray(random.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(folder / f"images/i{number}.png")
        rows.append(f"i{number},P{number // 4},class {number // 4 % 10}")
    (folder / "labels.csv").write_text("\n".join(rows), encoding="utf-8")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def measure(folder: Path) -> str:
    os.environ["POOLBENCH_CACHE"] = str(folder / "cache")
    import_module("sklearn.model_selection")
    dataset = ImageFolder(path=folder / "images", labels=folder / "labels.csv", size=32)
    before, marks = peak_megabytes(), [time.perf_counter()]
    for _ in range(2):
        data = prepare(dataset, "benchmark")
        marks.append(time.perf_counter())
    for split in (Split(), Split(folds=5)):
        for fold in split.fold_numbers():
            draw(data, split, 0.1, 0, fold)
        marks.append(time.perf_counter())
    steps = zip(("decoding", "from the cache", "a random split", "five folds"), np.diff(marks), strict=True)
    times = ", ".join(f"{step} {seconds:.2f} s" for step, seconds in steps)
    return f"{sum(data.counts):,} images: {times}; peak memory grew by {peak_megabytes() - before:.0f} MB"


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (10_000, 100_000)):
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            write(Path(scratch), count)
            print(fresh.submit(measure, Path(scratch)).result())
