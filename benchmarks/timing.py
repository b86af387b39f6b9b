"""Times one study one way, as a whole process with cold caches."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from studies import Study, arrays, recipe, sample

from poolbench.workers.process import ENVIRONMENT

HERE = Path(__file__).parent
WAYS = ["poolbench", "tuned-eager", "tuned-compiled", "usual"]
CACHES = ["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "POOLBENCH_CACHE"]


class Timing(NamedTuple):
    seconds: float
    accuracy: float
    """The mean over all trials."""
    scaled: bool = False
    """The script ran a sample, and the time of its trials was scaled up."""


def run_cold(
    command: list[str], folder: Path, limit: float | None = None, compiler: bool = True
) -> tuple[bytes, float]:
    """The output and the seconds of a Python command whose caches are all in `folder`."""
    cold = os.environ | dict.fromkeys(CACHES, str(folder)) | ({} if compiler else {"CXX": "absent", "CC": "absent"})
    if Path(command[0]).name.startswith("tuned"):
        cold |= ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *command], cwd=folder, env=cold, timeout=limit)
    return output, time.perf_counter() - start


def time_way(way: str, whole: Study, limit: float | None = None) -> Timing:
    study = sample(whole, way)
    with tempfile.TemporaryDirectory() as name:
        folder, (script, _, mode) = Path(name), way.partition("-")
        np.savez(data := folder / "data.npz", allow_pickle=False, **arrays(study))
        (folder / "recipe.yaml").write_text(json.dumps(recipe(study, data)), encoding="utf-8")
        command = [str(HERE / f"{script}.py"), json.dumps(asdict(study)), str(data), mode]
        if way == "poolbench":
            command = ["-m", "poolbench", "run", "recipe.yaml", "--out", "out", "--device", study.device]
        output, seconds = run_cold(command, folder, limit, study.compiler)
        if way == "poolbench":
            trials = json.loads((folder / "out" / "report.json").read_bytes())["trials"]
            return Timing(seconds, statistics.mean(trial["metrics"]["accuracy"] for trial in trials))
    result = json.loads(output)
    rest = result["seconds"] * (whole.work / study.work - 1)
    return Timing(seconds + rest, statistics.mean(result["accuracies"]), study != whole)
