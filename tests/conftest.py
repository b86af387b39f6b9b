import math
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

import poolbench
from poolbench.analysis.leaderboard import analyse
from poolbench.architectures.timm_models import TimmModel
from poolbench.cli import app
from poolbench.errors import StorageError
from poolbench.fast.convolutions import products
from poolbench.fast.kernels import launching, machine_code, routines, sorting
from poolbench.plugin.loading.reads import listening
from poolbench.results.report import Report
from poolbench.training.cohort import Cohort, WorkerContext
from poolbench.training.devices import set_up
from poolbench.workers.serve import failure_of

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POOLBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "80")
    yield
    for name, module in list(sys.modules.items()):  # what this test's plugins imported
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def kernels_everywhere(monkeypatch):
    """Even on maps so small that they do not repay it."""
    monkeypatch.setattr("poolbench.fast.kernels.planning._WORTH_A_KERNEL", 0)
    for name in (
        "convolutions.dense._LEAST_IMAGES",
        "convolutions.dense._LEAST_MULTIPLY_ADDS",
        "convolutions.depthwise._LEAST_MULTIPLY_ADDS",
        "convolutions.direct._LEAST_MULTIPLY_ADDS",
        "convolutions.winograd._LEAST_CHANNELS",
        "convolutions.winograd._LEAST_TILES",
        "fusion.layers._LEAST_NORMALISED",
    ):
        monkeypatch.setattr(f"poolbench.fast.{name}", 0)


@pytest.fixture
def registers(monkeypatch):
    """Has kernels written as for a CPU with registers of so many bytes. LLVM fits them to the one that is here."""
    target, features = machine_code._host()
    caches = launching._built, products._plan, products._built, sorting._built, routines._recorded

    def registers(size):
        claimed = type(features)({"avx": size >= 32, "avx512f": size == 64})
        claimed.flatten = features.flatten
        monkeypatch.setattr(machine_code, "_host", lambda: (target, claimed))
        for each in caches:
            each.cache_clear()

    yield registers
    for each in caches:
        each.cache_clear()


@pytest.fixture
def real_data():
    if not (Path(os.environ.get("POOLBENCH_DATA", "")) / "MNIST" / "raw").is_dir():
        pytest.skip("set POOLBENCH_DATA to a folder that holds MNIST/raw, cifar10.npz and skin")
    return Path(os.environ["POOLBENCH_DATA"])


@pytest.fixture
def needs_weights():
    """Skips the rest of a test if one of timm's models cannot be downloaded."""

    def needs_weights(model):
        try:
            TimmModel(model=model, pretrained=True).download()
        except poolbench.InputError as error:
            pytest.skip(str(error))

    return needs_weights


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def stripes(tmp_path):
    """An npz of noisy 32×32 images whose class says which band is brighter."""

    def stripes(name="stripes.npz", train=90, test=45, classes=3, test_seed=1):
        arrays = {}
        for part, count, seed in (("train", train, 0), ("test", test, test_seed)):
            labels = np.arange(count) % classes
            images = np.random.default_rng(seed).integers(0, 200, (count, 32, 32), dtype=np.uint8)
            for image, label in zip(images, labels, strict=True):
                image[8 * label : 8 * label + 8] += 30
            arrays |= {f"x_{part}": images, f"y_{part}": labels}
        np.savez(tmp_path / name, **arrays)
        return {"name": "npz", "path": str(tmp_path / name)}

    return stripes


@pytest.fixture
def recipe(stripes):
    """A study that trains in a moment."""
    return {
        "name": "small",
        "dataset": stripes(),
        "architecture": "lenet5",
        "operators": ["alpha"],
        "baselines": ["max", "avg"],
        "seeds": 2,
        "training": {"epochs": 2},
    }


@pytest.fixture
def with_costs(monkeypatch):
    """Operators are timed, and any figure counts as steady, so that no test depends on the machine's load."""
    monkeypatch.setattr("poolbench.study.stopwatch.MOST_SPREAD", math.inf)


@pytest.fixture
def trained(monkeypatch, request):
    """Runs workers' jobs in this process, which saves their start-up, and lists the cohorts that they train."""
    cohorts = []
    if "with_costs" not in request.fixturenames:  # timing takes longer than most tests' training
        monkeypatch.setattr("poolbench.study.stages.measure_costs", lambda *given: {})

    class Inline:
        is_alive, forks = True, None

        def __init__(self, forks):
            pass

        def run(self, job, device, progress, notice):
            call = pickle.loads(job.call)
            cohorts.extend(each for each in tree_leaves(call.args) if isinstance(each, Cohort))
            try:
                with listening(notice):
                    return call(WorkerContext(torch.device(device) if device == "cpu" else set_up(device), progress))
            except StorageError:
                raise
            except Exception as error:
                return failure_of(error)

        def stop(self):
            pass

    for module in ("study.run", "workers.pool"):
        monkeypatch.setattr(f"poolbench.{module}.Worker", Inline)
    monkeypatch.setattr("poolbench.training.devices.choose", lambda wanted: ["cuda:0" if wanted == "cuda" else "cpu"])
    return cohorts


@pytest.fixture
def run(trained):
    return lambda recipe, **options: poolbench.run(recipe, **{"quiet": True, **options})


@pytest.fixture
def cli(trained):
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def command():
    """The real command, with real workers."""
    return lambda *words, **options: subprocess.run(
        [sys.executable, "-m", "poolbench", *map(str, words)], capture_output=True, text=True, timeout=400, **options
    )


@pytest.fixture
def numbers():
    """All that training decides, by trial. Only timings may differ between two runs."""
    return lambda report: {
        (trial.setting, trial.label, trial.seed, trial.fold): (
            trial.status,
            {**trial.metrics, "seconds": 0},
            trial.history,
            trial.confusion,
            trial.learned,
        )
        for trial in report.trials
    }


@pytest.fixture
def made_up():
    """A report from chosen results: {setting: {label: a value for each seed, None for a failure}}."""

    def made_up(
        results, baselines=("max",), metric="accuracy", margin=0.005, folds=None, first_seed=0, validation=None
    ):
        count = max(len(values) for own in results.values() for values in own.values()) // (folds or 1)
        settings, trials = [], []
        for setting, own in results.items():
            operators = []
            for label, values in own.items():
                name = label.partition("(")[0]
                about = {"label": label, "operator": name, "params": {"variant": label}}
                role = "baseline" if label in baselines else "candidate"
                operators.append(
                    {**about, "role": role, "sweep": f"{name}(…)" if label in (validation or {}) else None}
                )
                for index, value in enumerate(values):
                    seed, fold = divmod(index, folds) if folds else (index, None)
                    held = {metric: validation[label]} if label in (validation or {}) else {}
                    outcome = {"status": "ok", "metrics": {metric: value}, "validation": held}
                    outcome = {"status": "failed", "error": "broke"} if value is None else outcome
                    trials.append({**about, **outcome, "setting": setting, "seed": first_seed + seed, "fold": fold})
            sizes = {"train": 9000, "validation": 1000, "test": 10_000}
            config = {"training": {"epochs": 10, "variant": setting}}
            about = {"name": setting, "config": config, "data": "d" * 32, "classes": ["a", "b"], "sizes": sizes}
            settings.append({**about, "folds": folds, "operators": operators})
        versions = dict.fromkeys(["poolbench", "torch", "python", "device", "hardware"], "1")
        return analyse(
            Report(
                recipe={"name": "made-up"},
                environment={**versions, "plugins": {}},
                metric=metric,
                margin=margin,
                seeds=list(range(first_seed, first_seed + count)),
                settings=settings,
                trials=trials,
            )
        )

    return made_up
