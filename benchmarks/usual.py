"""The usual script: DataLoader and ToTensor, eager, `unfold` + `topk`, one trial at a time.

Usage: usual.py STUDY DATA.npz. Prints each trial's test accuracy as a JSON list.
"""

import copy
import json
import sys
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from networks import network
from numpy.typing import NDArray
from PIL import Image
from studies import STUDIES, THRESHOLD, VALIDATION, Choice, Study
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, random_split
from torchvision.transforms import ToTensor

Sample = tuple[Tensor, int]


class Pictures(Dataset[Sample]):
    """Serves images as torchvision's CIFAR10 and MNIST do."""

    def __init__(self, images: NDArray[Any], labels: NDArray[Any]) -> None:
        self.images, self.labels, self.transform = images.squeeze(), labels.tolist(), ToTensor()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class Pool(nn.Module):
    def __init__(self, choice: Choice, size: int, ceil_mode: bool) -> None:
        super().__init__()
        (self.name, self.value), self.size, self.ceil_mode = choice, size, ceil_mode

    def forward(self, x: Tensor) -> Tensor:
        size, ceil_mode = self.size, self.ceil_mode
        if self.name == "max":
            return F.max_pool2d(x, size, ceil_mode=ceil_mode)
        if self.name == "avg":
            return F.avg_pool2d(x, size, ceil_mode=ceil_mode)
        if self.name == "alpha":
            peak, mean = F.max_pool2d(x, size, ceil_mode=ceil_mode), F.avg_pool2d(x, size, ceil_mode=ceil_mode)
            return self.value * peak + (1 - self.value) * mean
        if ceil_mode and (extra := -x.shape[-1] % size):
            x = F.pad(x, (0, extra, 0, extra), mode="replicate")
        windows = x.unfold(2, size, size).unfold(3, size, size).flatten(-2)
        if self.name == "tempered":
            return (windows * (windows / self.value).softmax(-1)).sum(-1)
        top = windows.topk(int(self.value)).values
        if self.name == "avg-topk":
            return top.mean(-1)
        return torch.where(top[..., 0] >= THRESHOLD, top[..., 0], top.mean(-1))


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader[Sample], device: str) -> float:
    model.eval()
    return float(torch.cat([model(x.to(device)).argmax(1).cpu() == y for x, y in loader]).float().mean())


def trial(study: Study, data: dict[str, NDArray[Any]], choice: Choice, seed: int) -> float:
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, held = random_split(Pictures(data["x_train"], data["y_train"]), [1 - VALIDATION, VALIDATION])
    pool = partial(Pool, choice, study.size, study.architecture == "lenet5")
    model = network(study.architecture, data["x_train"].shape[-1], pool).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    best, weights = -1.0, model.state_dict()
    for _ in range(study.epochs):
        model.train()
        for x, y in DataLoader(train, study.batch_size, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        if (score := accuracy(model, DataLoader(held, 256), device)) > best:
            best, weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return accuracy(model, DataLoader(Pictures(data["x_test"], data["y_test"]), 256), device)


if __name__ == "__main__":
    chosen, loaded = STUDIES[sys.argv[1]], dict(np.load(sys.argv[2]))
    print(json.dumps([trial(chosen, loaded, op, seed) for op in chosen.operators for seed in range(chosen.seeds)]))
