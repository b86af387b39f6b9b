"""Prints the share of a study's time that goes into checking its fast paths, and any path that was given up.

    python benchmarks/audit.py [STUDY...]

The study's jobs run in this process, one after another, so that the checks can be timed where they happen.
"""

import pickle
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from studies import CPU_STUDIES, GPU_STUDIES, Study, arrays, recipe

from poolbench.fast import audit, buffered_model, fallback
from poolbench.recipe.document import read
from poolbench.render.progress import Progress
from poolbench.results.store import Store
from poolbench.study import inspection
from poolbench.study.options import Options
from poolbench.study.stages import run_study
from poolbench.training.cohort import WorkerContext
from poolbench.training.devices import set_up
from poolbench.workers.process import Job

seconds = defaultdict[str, float](float)
running: list[str] = []


class ThisProcess:
    is_alive, forks = True, None

    def run(self, job: Job, device: str, *_: object) -> Any:
        return pickle.loads(job.call)(WorkerContext(set_up(device)))

    def stop(self) -> None:
        """There is no process to stop."""


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_calls(owner: Any, name: str, part: str, only_within: str | None = None) -> None:
    """Add the time of calls to `part`. Within a timed call, only a function with that part as `only_within` counts."""
    function: Callable[..., Any] = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        if (running[-1] if running else None) != only_within:
            return function(*args, **kwargs)
        running.append(part)
        start = now()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[running.pop()] += now() - start

    setattr(owner, name, timed)


def measure(name: str, study: Study) -> None:
    seconds.clear()
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "data.npz"), allow_pickle=False, **arrays(study))
        worker: Any = ThisProcess()
        store, options, start = Store(Path(folder, "store"), print), Options(study.device, workers=1), now()
        report = run_study(read(recipe(study, data)), store, options, Progress(quiet=True), worker, lambda: None)
    total = now() - start
    seconds["in training"] -= seconds.pop("real steps", 0)
    parts = ", ".join(f"{part} {value:.2f} s" for part, value in seconds.items())
    print(f"{name}: the audit takes {sum(seconds.values()) / total:.1%} of {total:.1f} s ({parts})", flush=True)
    for trial in report.trials:
        if trial.paths_given_up:
            print(f"  {trial.label}, seed {trial.seed}, gave up {trial.paths_given_up}", flush=True)


if __name__ == "__main__":
    time_calls(inspection, "examine", "before training")
    time_calls(fallback, "check_against_cpu", "against the CPU")
    time_calls(audit.Audit, "__init__", "on admission")
    time_calls(audit.Audit, "admit", "on admission")
    time_calls(audit.Audit, "sample", "in samples")
    time_calls(audit.Audit, "_check", "in training")
    # An audited step is also a step of the training, which would be taken anyway.
    time_calls(buffered_model.BufferedModel, "step", "real steps", only_within="in training")
    time_calls(buffered_model.BufferedModel, "scores", "real steps", only_within="in training")
    for name in sys.argv[1:] or ["headline"]:
        measure(name, (CPU_STUDIES | GPU_STUDIES)[name])
