"""The studies that are timed, each stated once for the scripts and for poolbench."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Choice = tuple[str, float]
"""An operator's name and its one parameter: K, α or a temperature."""
Arrays = dict[str, NDArray[Any]]

VALIDATION = 0.1
THRESHOLD = 0.7
DEGREES, SHIFT = 20, 0.1
ALPHAS = tuple(("alpha", alpha) for alpha in (0.25, 0.5, 0.65, 0.9))
PARAMETER = {"avg-topk": "k", "t-max-avg": "k", "alpha": "alpha", "tempered": "temperature"}
SHAPES = {
    "cifar10": (50_000, 32, 32, 3),
    "cifar10-64": (50_000, 64, 64, 3),
    "mnist": (60_000, 32, 32, 1),
    "skin": (165, 64, 64, 3),
}
STOCK = ("vgg11", "mobilenet_v3_small")
"""Models that both sides take from torchvision."""


def eight(k: int) -> tuple[Choice, ...]:
    return (("max", 0), ("avg", 0), ("avg-topk", k), ("t-max-avg", k), *ALPHAS)


@dataclass(frozen=True)
class Study:
    dataset: str = "cifar10"
    architecture: str = "lenet5"
    size: int = 2
    """Of the windows; `resnet18` keeps its own."""
    operators: tuple[Choice, ...] = eight(k=3)
    seeds: int = 2
    epochs: int = 1
    batch_size: int = 16
    images: int | None = None
    """Use this many training images and a fifth as many test images; None for all."""
    augment: bool = False
    compiler: bool = True
    device: str = "cpu"
    over_tuned: float | None = 2
    over_usual: float | None = None
    """The targets."""

    @property
    def work(self) -> int:
        return self.seeds * self.epochs * (self.images or SHAPES[self.dataset][0])


_WIDE = Study(operators=(("max", 0), ("t-max-avg", 3)), seeds=1, batch_size=64)
_STOCK = replace(_WIDE, dataset="cifar10-64", over_tuned=1.5)
_SMALL = Study(operators=eight(k=3)[:5], over_tuned=None, over_usual=1)

CPU_STUDIES = {
    "headline": Study(epochs=3, over_tuned=4, over_usual=8),
    "plugin": Study(operators=(*eight(k=3)[:-1], ("tempered", 2.0))),
    "module": Study(operators=(*eight(k=3)[:4], ("module", 0)), over_tuned=1.5),
    "pool-3": Study(size=3, operators=eight(k=4)),
    "pool-4": Study(size=4, operators=eight(k=6)),
    "mnist": Study(dataset="mnist"),
    "simple-cnn": Study(architecture="simple-cnn", batch_size=64, images=20_000),
    "enhanced-cnn": replace(_WIDE, architecture="enhanced-cnn", images=4000),
    "skin-cnn": replace(_WIDE, architecture="skin-cnn", dataset="skin", batch_size=30, epochs=20, augment=True),
    "resnet18": replace(_WIDE, architecture="resnet18", images=8000),
    "vgg11": replace(_STOCK, architecture="vgg11", batch_size=32, images=3000),
    "mobilenet-v3": replace(_STOCK, architecture="mobilenet_v3_small", images=20_000),
    "tiny": replace(_SMALL, images=500, epochs=2),
    "no-compiler": replace(_SMALL, operators=(*eight(k=3)[:4], ("tempered", 2.0)), images=5000, compiler=False),
    # Nothing is tuned on these.
    "held-out-lenet5": Study(
        "mnist", size=3, operators=eight(k=5)[:5], seeds=3, batch_size=50, images=30_000, over_tuned=3
    ),
    "held-out-skin-cnn": replace(_WIDE, architecture="skin-cnn", dataset="mnist", batch_size=24, images=8000),
}
GPU_STUDIES = {
    "gpu-headline": Study(epochs=3, seeds=6, device="cuda", over_tuned=4, over_usual=50),
    "gpu-enhanced-cnn": Study(
        "cifar10", "enhanced-cnn", 2, eight(k=3)[:5], 1, 3, 64, device="cuda", over_tuned=None, over_usual=2
    ),
}


def sample(study: Study, way: str) -> Study:
    """What a script really runs. On a GPU the whole study would take it too long."""
    if study.device == "cpu" or way == "poolbench":
        return study
    return replace(study, seeds=1, epochs=1, images=8000 if way == "usual" else study.images)


def from_arguments() -> tuple[Study, str]:
    """A script's study, and the path of its data."""
    return Study(**json.loads(sys.argv[1])), sys.argv[2]


def arrays(study: Study) -> Arrays:
    """`x_train`, `y_train`, `x_test` and `y_test`; images are uint8, N×H×W×C."""
    root = os.environ.get("POOLBENCH_DATA")
    data = _READERS[study.dataset](Path(root)) if root else _noise(*SHAPES[study.dataset])
    if study.images:
        for part, count in (("train", study.images), ("test", study.images // 5)):
            keep = np.random.default_rng(0).permutation(len(data[f"y_{part}"]))[:count]
            data[f"x_{part}"], data[f"y_{part}"] = data[f"x_{part}"][keep], data[f"y_{part}"][keep]
    return data


def _mnist(root: Path) -> Arrays:
    data, raw = {}, root / "MNIST" / "raw"
    for part, prefix in (("train", "train"), ("test", "t10k")):
        images = np.fromfile(raw / f"{prefix}-images-idx3-ubyte", np.uint8, offset=16).reshape(-1, 28, 28, 1)
        data[f"x_{part}"] = np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)))
        data[f"y_{part}"] = np.fromfile(raw / f"{prefix}-labels-idx1-ubyte", np.uint8, offset=8)
    return data


def _skin(root: Path) -> Arrays:
    from PIL import Image

    count, height, width, _ = SHAPES["skin"]
    files = sorted(root.glob("skin/*/*"))
    files = [files[number] for number in np.random.default_rng(0).permutation(len(files))[: count + count // 5]]
    images = np.stack([np.asarray(Image.open(file).convert("RGB").resize((width, height))) for file in files])
    labels, cut = np.array([file.parent.name == "malignant" for file in files], np.uint8), len(files) * 5 // 6
    return {"x_train": images[:cut], "y_train": labels[:cut], "x_test": images[cut:], "y_test": labels[cut:]}


def _noise(count: int, *shape: int) -> Arrays:
    source, data = np.random.default_rng(0), Arrays()
    for part, size in (("train", count), ("test", count // 5)):
        data |= {f"x_{part}": source.integers(0, 256, (size, *shape), np.uint8), f"y_{part}": np.arange(size) % 10}
    return data


def _cifar10(root: Path, zoom: int = 1) -> Arrays:
    data = np.load(root / "cifar10.npz")
    return {name: each.repeat(zoom, 1).repeat(zoom, 2) if each.ndim == 4 else each for name, each in data.items()}


_READERS: dict[str, Callable[[Path], Arrays]] = {
    "cifar10": _cifar10,
    "cifar10-64": partial(_cifar10, zoom=2),
    "mnist": _mnist,
    "skin": _skin,
}


def recipe(study: Study, data: Path) -> dict[str, Any]:
    entries = [{"name": name, **({PARAMETER[name]: v} if name in PARAMETER else {})} for name, v in study.operators]
    module: dict[str, object] = {"name": "module", "source": f"{Path(__file__).with_name('mix_pool.py')}:MixPool"}
    entries, is_stock = [module if each["name"] == "module" else each for each in entries], study.architecture in STOCK
    sites = {"resnet18": {"sites": "stem"}, "skin-cnn": {"size": study.size, "sites": ["pool1", "pool2", "pool3"]}}
    sites |= {"vgg11": {}, "mobilenet_v3_small": {"sites": "head"}}
    return {
        "name": "benchmark",
        "dataset": {"name": "npz", "path": str(data)},
        "architecture": {"name": "torchvision", "model": study.architecture} if is_stock else study.architecture,
        "pool": sites.get(study.architecture, {"size": study.size}),
        "baselines": entries[:4] if len(entries) > 4 else [],
        "operators": entries[4:] or entries,
        "seeds": study.seeds,
        "validation": VALIDATION,
        "augment": {"flip": True, "rotate": DEGREES, "shift": SHIFT} if study.augment else {},
        "training": {"epochs": study.epochs, "batch_size": study.batch_size},
        "plugins": [str(Path(__file__).with_name("tempered.py"))],
    }
