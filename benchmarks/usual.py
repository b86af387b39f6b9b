"""The usual script: DataLoader and ToTensor, eager, `unfold` + `topk`, one trial at a time.

Usage: usual.py STUDY_AS_JSON DATA.npz. Prints the test accuracies and the seconds in trials, as JSON.
"""

import copy
import json
import time
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from networks import Windows, network, pool_for
from numpy.typing import NDArray
from PIL import Image
from studies import DEGREES, SHIFT, THRESHOLD, VALIDATION, Arrays, Choice, Study, from_arguments
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset, random_split
from torchvision import transforms

Sample = tuple[Tensor, int]


class Pictures(Dataset[Sample]):
    """Serves images as torchvision's CIFAR10 and MNIST do."""

    def __init__(self, images: NDArray[Any], labels: NDArray[Any], *changes: Any) -> None:
        self.images, self.labels = images.squeeze(), labels.tolist()
        self.transform = transforms.Compose([*changes, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class Pool(nn.Module):
    def __init__(self, choice: Choice, windows: Windows) -> None:
        super().__init__()
        (self.name, self.value), self.windows = choice, windows

    def forward(self, x: Tensor) -> Tensor:
        size, stride, padding, ceil_mode = self.windows
        if self.name == "max":
            return F.max_pool2d(x, size, stride, padding, ceil_mode=ceil_mode)
        if self.name == "avg":
            return F.avg_pool2d(x, *self.windows)
        if self.name == "alpha":
            peak = F.max_pool2d(x, size, stride, padding, ceil_mode=ceil_mode)
            return self.value * peak + (1 - self.value) * F.avg_pool2d(x, *self.windows)
        if (extra := -x.shape[-1] % size * ceil_mode) or padding:
            x = F.pad(x, (padding, padding + extra) * 2, mode="replicate")
        windows = x.unfold(2, size, stride).unfold(3, size, stride).flatten(-2)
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


def trial(study: Study, data: Arrays, choice: Choice, seed: int) -> float:
    torch.manual_seed(seed)
    device, images, labels = study.device, data["x_train"], data["y_train"]
    train, held = random_split(Pictures(images, labels), [1 - VALIDATION, VALIDATION])
    if study.augment:
        changes = [transforms.RandomHorizontalFlip(), transforms.RandomAffine(DEGREES, (SHIFT, SHIFT))]
        train = Subset(Pictures(images, labels, *changes), train.indices)
    model = network(study, images.shape[1:], partial(pool_for, choice, Pool)).to(device)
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
    chosen, path = from_arguments()
    loaded, trials = dict(np.load(path)), [(op, seed) for op in chosen.operators for seed in range(chosen.seeds)]
    if chosen.device == "cuda":  # keeps CUDA's start out of the seconds that are scaled up
        trial(chosen, {name: array[:500] for name, array in loaded.items()}, *trials[0])
    start, scores = time.perf_counter(), [trial(chosen, loaded, *each) for each in trials]
    print(json.dumps({"accuracies": scores, "seconds": time.perf_counter() - start}))
