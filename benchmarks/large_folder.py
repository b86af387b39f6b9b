"""The memory that data takes, however many workers read it.

Usage: python benchmarks/large_folder.py [IMAGES] [WORKERS]. Writes IMAGES drawn JPEGs of 256×256, trains LeNet-5 on
them at 32×32, and samples the memory of all processes: what is their own, and their shares of the decoded file.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image


def main(images: int, workers: int) -> None:
    random = np.random.default_rng(0)
    for number in range(images):
        (folder := Path("images", str(number % 2))).mkdir(parents=True, exist_ok=True)
        blocks = random.integers(0, 200, (8, 8, 3), dtype=np.uint8) + 50 * (number % 2)
        Image.fromarray(blocks).resize((256, 256), Image.Resampling.NEAREST).save(folder / f"{number}.jpg")
    recipe = {"dataset": {"name": "image-folder", "path": "images", "size": 256}, "architecture": "lenet5"}
    rest = {"operators": ["max"], "baselines": [], "seeds": workers, "training": {"epochs": 1, "batch_size": 64}}
    Path("study.yaml").write_text(json.dumps(recipe | rest), encoding="utf-8")
    words = [sys.executable, "-m", "poolbench", "run", "study.yaml", "--workers", str(workers)]
    process, shared, own = psutil.Popen(words, env=os.environ | {"POOLBENCH_CACHE": "cache"}), 0, 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            maps = [each.memory_maps() for each in (process, *process.children(recursive=True))]
            shared = max(shared, sum(part.pss for parts in maps for part in parts if part.path.endswith("/images")))
            own = max(own, *(sum(part.anonymous for part in parts) for parts in maps))
        time.sleep(1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    print(
        f"{images} images, {workers} workers: {shared / 1e9:.2f} GB of data mapped, {own / 1e9:.2f} GB own in a process"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_605, int(sys.argv[2]) if len(sys.argv) > 2 else 3)
