"""The studies that are timed, each stated once for the scripts and for poolbench."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Choice = tuple[str, float]
"""An operator's name and its one parameter: K, α or a temperature."""

VALIDATION = 0.1
THRESHOLD = 0.7
ALPHAS = tuple(("alpha", alpha) for alpha in (0.25, 0.5, 0.65, 0.9))
PARAMETER = {"avg-topk": "k", "t-max-avg": "k", "alpha": "alpha", "tempered": "temperature"}


def eight(k: int) -> tuple[Choice, ...]:
    return (("max", 0), ("avg", 0), ("avg-topk", k), ("t-max-avg", k), *ALPHAS)


@dataclass(frozen=True)
class Study:
    dataset: str = "cifar10"
    architecture: str = "lenet5"
    size: int = 2
    operators: tuple[Choice, ...] = eight(k=3)
    seeds: int = 2
    epochs: int = 1
    batch_size: int = 16
    images: int | None = None
    """Use this many training images and a fifth as many test images; None for all."""


STUDIES = {
    "headline": Study(epochs=3),
    "plugin": Study(operators=(*eight(k=3)[:-1], ("tempered", 2.0))),
    "pool-3": Study(size=3, operators=eight(k=4)),
    "pool-4": Study(size=4, operators=eight(k=6)),
    "mnist": Study(dataset="mnist"),
    "simple-cnn": Study(architecture="simple-cnn", batch_size=64),
    "tiny": Study(operators=eight(k=3)[:5], images=500, epochs=2),
}
STUDIES["enhanced-cnn"] = replace(
    STUDIES["simple-cnn"], architecture="enhanced-cnn", operators=(("max", 0),), images=10_000
)


def arrays(study: Study) -> dict[str, NDArray[Any]]:
    """The study's data as `x_train`, `y_train`, `x_test`, `y_test`; images are uint8, N×H×W×C."""
    root = Path(os.environ["POOLBENCH_DATA"])
    if study.dataset == "cifar10":
        data = dict(np.load(root / "cifar10.npz"))
    else:
        data = {}
        for part, prefix in (("train", "train"), ("test", "t10k")):
            raw = root / "MNIST" / "raw"
            images = np.fromfile(raw / f"{prefix}-images-idx3-ubyte", np.uint8, offset=16).reshape(-1, 28, 28, 1)
            data[f"x_{part}"] = np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)))
            data[f"y_{part}"] = np.fromfile(raw / f"{prefix}-labels-idx1-ubyte", np.uint8, offset=8)
    if study.images:
        for part, count in (("train", study.images), ("test", study.images // 5)):
            keep = np.random.default_rng(0).permutation(len(data[f"y_{part}"]))[:count]
            data[f"x_{part}"], data[f"y_{part}"] = data[f"x_{part}"][keep], data[f"y_{part}"][keep]
    return data


def recipe(study: Study, data: Path) -> dict[str, Any]:
    entries = [{"name": name, **({PARAMETER[name]: v} if name in PARAMETER else {})} for name, v in study.operators]
    return {
        "name": "benchmark",
        "dataset": {"name": "npz", "path": str(data)},
        "architecture": study.architecture,
        "pool": {"size": study.size},
        "baselines": entries[:4] if len(entries) > 4 else [],
        "operators": entries[4:] or entries,
        "seeds": study.seeds,
        "validation": VALIDATION,
        "training": {"epochs": study.epochs, "batch_size": study.batch_size},
        "plugins": [str(Path(__file__).with_name("tempered.py"))],
    }
