"""The tuned script: resident data, channels_last, fused Adam, `torch.compile` and a process per core.

It also has those of poolbench's tricks that a script can borrow: the allocator settings, flushed
denormals, tanh through sigmoid, and no sort in top-K.

Usage: tuned.py STUDY DATA.npz compiled|eager. Prints each trial's test accuracy as a JSON list.
"""

import copy
import json
import multiprocessing
import os
import sys
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from networks import network
from studies import STUDIES, THRESHOLD, VALIDATION, Choice
from torch import Tensor, nn


class Tanh(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 2 * torch.sigmoid(2 * x) - 1


class Pool(nn.Module):
    def __init__(self, choice: Choice, size: int, ceil_mode: bool) -> None:
        super().__init__()
        self.name, self.size, self.ceil_mode = choice[0], size, ceil_mode
        self.k = int(choice[1])
        self.value = nn.Buffer(torch.tensor(float(choice[1])))  # a tensor, so that every α shares one compilation

    def forward(self, x: Tensor) -> Tensor:
        peak = partial(F.max_pool2d, kernel_size=self.size, ceil_mode=self.ceil_mode)
        mean = partial(F.avg_pool2d, kernel_size=self.size, ceil_mode=self.ceil_mode)
        if self.name == "max":
            return peak(x)
        if self.name == "avg":
            return mean(x)
        if self.name == "alpha":
            return torch.lerp(mean(x), peak(x), self.value)
        if self.name == "tempered":
            weights = (x / self.value).exp()
            return mean(x * weights) / mean(weights)
        if self.k == self.size**2 - 1:
            top = (self.size**2 * mean(x) + peak(-x)) / self.k
        else:
            top, rest = torch.zeros(()), x
            for _ in range(self.k):
                value, where = F.max_pool2d_with_indices(rest, [self.size] * 2, ceil_mode=self.ceil_mode)
                top = top + value.clamp(min=-1) / self.k
                rest = rest.flatten(2).scatter(2, where.flatten(2), -torch.inf).view_as(x)
        if self.name == "avg-topk":
            return top
        largest = peak(x)
        return torch.where(largest >= THRESHOLD, largest, top)


@cache
def resident(part: str) -> tuple[Tensor, Tensor]:
    """Images as float N×H×W×C, and labels."""
    data = np.load(sys.argv[2])
    return torch.from_numpy(data[f"x_{part}"]).float().div_(255), torch.from_numpy(data[f"y_{part}"]).long()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    model.eval()
    guesses = torch.cat([model(x.permute(0, 3, 1, 2)).argmax(1) for x in images.split(128)])
    return float((guesses == labels).float().mean())


def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x.permute(0, 3, 1, 2)), y)


def trial(choice: Choice, seed: int) -> float:
    study = STUDIES[sys.argv[1]]
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    images, labels = resident("train")
    order = torch.randperm(len(labels))
    held, train = order.tensor_split([round(VALIDATION * len(labels))])
    pool = partial(Pool, choice, study.size, study.architecture == "lenet5")
    model = network(study.architecture, images.shape[-1], pool, Tanh).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    fast = torch.compile(loss, dynamic=False) if sys.argv[3] == "compiled" else loss
    best, weights = -1.0, model.state_dict()
    for _ in range(study.epochs):
        model.train()
        for batch in train[torch.randperm(len(train))].split(study.batch_size):
            optimizer.zero_grad()
            # The short last batch runs eagerly, which saves a compilation.
            (fast if len(batch) == study.batch_size else loss)(model, images[batch], labels[batch]).backward()
            optimizer.step()
        if (score := accuracy(model, images[held], labels[held])) > best:
            best, weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return accuracy(model, *resident("test"))


if __name__ == "__main__":
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**31), MALLOC_MMAP_THRESHOLD_=str(2**30), OMP_NUM_THREADS="1")
    chosen = STUDIES[sys.argv[1]]
    # Consecutive trials share an operator, so a process compiles only the operators that it trains.
    trials = [(op, seed) for op in chosen.operators for seed in range(chosen.seeds)]
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("spawn").Pool(cores) as processes:
        print(json.dumps(processes.starmap(trial, trials, chunksize=chosen.seeds if len(chosen.operators) > 1 else 1)))
