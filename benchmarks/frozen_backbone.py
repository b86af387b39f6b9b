"""Five heads on a frozen ResNet-18: poolbench, beside one forward pass and two scripts.

Usage: python benchmarks/frozen_backbone.py FOLDER [ROWS...]. FOLDER holds the skin images, in folders named for their
classes; 3,000 are taken, at 224 pixels. With `noise` for FOLDER, the images and torchvision's weights are random, which
takes the same time and needs no download. `--device cuda` times a GPU. Run nothing else on the machine meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

MODEL, IMAGES, SIDE = "resnet18.a1_in1k", 3000, 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SEEDS, EPOCHS, BATCH = 6, 10, 16
TRAIN, VALIDATION, TEST = 2160, 240, 600
"""poolbench's default split of the images."""
THIN_MODEL = """
from torch import nn

def thin():
    return nn.Sequential(nn.Conv2d(3, 512, 32, 32), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 2))
"""
RANDOM = {"name": "torchvision", "model": "resnet18"}
ROWS = ["study", "scripts", "memory"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
ARGUMENTS = parser.parse_args()
DEVICE, IS_NOISE = ARGUMENTS.device, Path("noise") == ARGUMENTS.folder


class Head(nn.Module):
    """As a script would write GeM and the four baselines."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.p, self.fc = name, nn.Parameter(torch.tensor(3.0)), nn.Linear(512, 2)

    def forward(self, maps: Tensor) -> Tensor:
        x = maps.flatten(2)
        if self.name == "gem":
            pooled = x.clamp(min=1e-6).pow(self.p).mean(2).pow(1 / self.p)
        elif self.name in ("max", "avg"):
            pooled = x.amax(2) if self.name == "max" else x.mean(2)
        else:
            top = x.topk(19).values
            pooled = top.mean(2) if self.name == "avg-topk" else top[..., 0].where(top[..., 0] >= 0.7, top.mean(2))
        logits: Tensor = self.fc(pooled)
        return logits


def read_images(folder: Path) -> tuple[Tensor, Tensor]:
    if IS_NOISE:
        return torch.randint(256, (IMAGES, SIDE, SIDE, 3), dtype=torch.uint8), torch.arange(IMAGES) % 2
    files = sorted(folder.rglob("*.jpg"))
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))[:IMAGES]]
    if len(files) < IMAGES:
        sys.exit(f"{folder} holds {len(files)} JPEG images, and {IMAGES} are needed")
    images = np.stack([np.asarray(Image.open(file).convert("RGB").resize((SIDE, SIDE))) for file in files])
    return torch.from_numpy(images), torch.from_numpy(np.unique([f.parent.name for f in files], return_inverse=True)[1])


def plain_backbone() -> Callable[[Tensor], Tensor]:
    """From uint8 images to their last maps, in ordinary PyTorch on all cores."""
    if IS_NOISE:
        model = nn.Sequential(*list(import_module("torchvision.models").resnet18().children())[:-2])
    else:
        timm_model = import_module("timm").create_model(MODEL, pretrained=True, num_classes=0, global_pool="")
        model = nn.Sequential(timm_model)
    model.eval().to(DEVICE)
    mean, std = (torch.tensor(each, device=DEVICE)[:, None, None] for each in (MEAN, DEVIATION))
    return torch.no_grad()(lambda x: model((x.to(DEVICE).permute(0, 3, 1, 2).contiguous() / 255 - mean) / std))


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def one_epoch_of_heads(features: Tensor, labels: Tensor) -> None:
    for head in (Head(name).to(DEVICE) for name in ("gem", "max", "avg", "avg-topk", "t-max-avg")):
        optimizer = torch.optim.Adam(head.parameters())
        for chosen in torch.randperm(TRAIN).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(head(features[chosen]), labels[chosen]).backward()
            optimizer.step()
        with torch.no_grad():
            head(features[TRAIN : TRAIN + VALIDATION])


def run_poolbench(**changes: object) -> tuple[float, float, float]:
    """As a whole process: its seconds, the mean accuracy, and the most bytes that a worker had resident."""
    recipe = {
        "dataset": {"name": "npz", "path": "images.npz"},
        "architecture": {"freeze": True}
        | (RANDOM if IS_NOISE else {"name": "timm", "model": MODEL, "pretrained": True}),
        "pool": {"sites": "head"},
        "operators": ["gem"],
        "seeds": SEEDS,
        "training": {"epochs": EPOCHS, "batch_size": BATCH},
    }
    Path("study.yaml").write_text(json.dumps(recipe | changes), encoding="utf-8")
    words = [sys.executable, "-m", "poolbench", "run", "study.yaml", "--out", "out", "--device", DEVICE]
    start, resident = time.perf_counter(), 0
    process = psutil.Popen(words, env=os.environ | {"POOLBENCH_CACHE": "cache"}, stdout=sys.stderr)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            resident = max([resident, *(each.memory_info().rss for each in process.children(recursive=True))])
        time.sleep(0.2)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    trials = json.loads(Path("out", "report.json").read_bytes())["trials"]
    return seconds, statistics.mean(trial["metrics"]["accuracy"] for trial in trials), resident


def time_studies(images: Tensor, labels: Tensor, rows: list[str]) -> None:
    backbone, maps = plain_backbone(), list[Tensor]()
    backbone(images[:BATCH])
    one_pass = seconds_of(lambda: maps.extend(map(backbone, images.split(BATCH))))

    def show(name: str, seconds: float) -> None:
        print(f"{name}: {seconds:.1f} s, {seconds / one_pass:.2f} passes", flush=True)

    show("One plain forward pass", one_pass)
    if "study" in rows:
        np.savez("images.npz", x_train=images.numpy(), y_train=labels.numpy())
        seconds, accuracy, resident = run_poolbench()
        show("poolbench, five heads (target 1.3 on a CPU)", seconds)
        show("poolbench, a further head (target 0.33 on a CPU)", run_poolbench(operators=["gem", "lse"])[0])
        print(f"The five heads score {accuracy:.1%} on average. A worker had up to {resident / 1e9:.2f} GB resident.")
    if "scripts" in rows:  # one epoch of one seed is timed, and scaled up
        features, labels = torch.cat(maps), labels.to(DEVICE)
        one_epoch_of_heads(features, labels)
        heads = SEEDS * EPOCHS * seconds_of(lambda: one_epoch_of_heads(features, labels))
        show("A script that caches features", one_pass + heads)
        show("A script that does not", 5 * SEEDS * (EPOCHS * (TRAIN + VALIDATION) + TEST) / IMAGES * one_pass + heads)


def measure_memory(images: Tensor, labels: Tensor) -> None:
    """Ten times the images, through one convolution that gives features of ResNet-18's size in far less time."""
    many = images.repeat(10, 1, 1, 1)
    many[:, 0, 0, 0] = torch.arange(len(many)) // IMAGES  # so that none counts as a duplicate
    np.savez("many.npz", x_train=many.numpy(), y_train=labels.repeat(10).numpy())
    del many
    Path("model.py").write_text(THIN_MODEL, encoding="utf-8")
    thin = {"name": "module", "source": "model.py:thin", "freeze": True}
    study = {"architecture": thin, "baselines": ["avg"], "seeds": 2, "training": {"epochs": 1}}
    _, _, resident = run_poolbench(dataset={"name": "npz", "path": "many.npz"}, **study)
    print(f"With {10 * IMAGES:,} images, no worker had over {resident / 1e9:.2f} GB resident (target 3).")


if __name__ == "__main__":
    wanted = ARGUMENTS.rows or ROWS
    if unknown := set(wanted) - set(ROWS):
        parser.error(f"no row {', '.join(unknown)}")
    data = read_images(ARGUMENTS.folder)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if wanted != ["memory"]:
            time_studies(*data, wanted)
        if "memory" in wanted:
            measure_memory(*data)
