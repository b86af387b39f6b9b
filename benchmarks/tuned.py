"""The tuned script: resident data, channels_last, fused Adam, `torch.compile` and a process per core.

It also has those of poolbench's tricks that a script can borrow: the allocator settings, forked processes, flushed
denormals, tanh through sigmoid, top-K without a sort, no work on rows that are never read or on a filter's taps beside
a 1×1 map, and BatchNorm folded for evaluation. On a GPU each trial replays one CUDA graph.

Usage: tuned.py STUDY_AS_JSON DATA.npz compiled|eager. Prints the test accuracies and the seconds in trials, as JSON.
`timing.py` starts it with the allocator settings.
"""

import copy
import json
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from networks import Windows, network, pool_for
from studies import DEGREES, SHIFT, THRESHOLD, VALIDATION, Choice, from_arguments
from torch import Tensor, nn

STUDY, DATA = from_arguments()


class Tanh(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 2 * torch.sigmoid(2 * x) - 1 if x.is_cpu and x.dim() == 4 else x.tanh()


class Conv(nn.Conv2d):
    """A padded 3×3 convolution."""

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] == (1, 1):
            return F.linear(x.flatten(1), self.weight[:, :, 1, 1].contiguous(), self.bias)[..., None, None]
        return super().forward(x)


class Pool(nn.Module):
    def __init__(self, choice: Choice, windows: Windows) -> None:
        super().__init__()
        self.name, self.k, self.windows = choice[0], int(choice[1]), windows
        self.value = nn.Buffer(torch.tensor(float(choice[1])))  # a tensor, so that every α shares one compilation

    def forward(self, x: Tensor) -> Tensor:
        size, stride, padding, ceil_mode = self.windows
        peak = partial(F.max_pool2d, kernel_size=size, stride=stride, padding=padding, ceil_mode=ceil_mode)
        mean = partial(F.avg_pool2d, kernel_size=size, stride=stride, padding=padding, ceil_mode=ceil_mode)
        if self.name == "max":
            return peak(x)
        if self.name == "avg":
            return mean(x)
        if self.name == "alpha":
            return torch.lerp(mean(x), peak(x), self.value)
        if self.name == "tempered":
            weights = (x / self.value).exp()
            return mean(x * weights) / mean(weights)
        top = (size**2 * mean(x) + peak(-x)) / self.k if self.k == size**2 - 1 else self.top_mean(x)
        if self.name == "avg-topk":
            return top
        largest = peak(x)
        return torch.where(largest >= THRESHOLD, largest, top)

    def top_mean(self, x: Tensor) -> Tensor:
        """By compare-and-swap, which takes half as long as `topk` or as taking maxima one by one."""
        size, stride, padding, ceil_mode = self.windows
        extra = -x.shape[-1] % size * ceil_mode
        x = F.pad(x, (padding, padding + extra) * 2, value=-1) if padding or extra else x
        if size == stride and x.shape[-1] % size == 0:
            values = x.unflatten(3, (-1, size)).unflatten(2, (-1, size)).permute(3, 5, 0, 2, 4, 1)
        else:
            values = x.unfold(2, size, stride).unfold(3, size, stride).permute(4, 5, 0, 2, 3, 1)
        values, top = values.contiguous().flatten(0, 1), list[Tensor]()
        with torch.no_grad():
            for value in values:
                for place, held in enumerate(top):
                    top[place], value = torch.maximum(held, value), torch.minimum(held, value)
                top += [value] * (len(top) < self.k)
            above = (values > top[-1]).float()
            tied = (values == top[-1]).float()
            shares = (above + tied * ((self.k - above.sum(0)) / tied.sum(0))) / self.k
        return torch.sum(values * shares, 0).permute(0, 3, 1, 2)


@cache
def resident(part: str) -> tuple[Tensor, Tensor]:
    """Images as float N×H×W×C, and labels."""
    data = np.load(DATA)
    images, labels = (torch.from_numpy(data[f"{kind}_{part}"]).to(STUDY.device) for kind in "xy")
    return images.float().div_(255), labels.long()


def augmented(x: Tensor) -> Tensor:
    angle, right, down, side = 2 * torch.rand(4, len(x), device=x.device) - 1
    cos, sin, mirror = (angle * math.radians(DEGREES)).cos(), (angle * math.radians(DEGREES)).sin(), side.sign()
    matrix = torch.stack([cos * mirror, -sin, 2 * SHIFT * right, sin * mirror, cos, 2 * SHIFT * down], 1).view(-1, 2, 3)
    x = F.grid_sample(x, F.affine_grid(matrix, list(x.shape), False), padding_mode="border", align_corners=False)
    return x.contiguous(memory_format=torch.channels_last)


def folded(model: nn.Module) -> nn.Module:
    """For evaluation: each BatchNorm that follows a convolution becomes a part of it."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        return model
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for (first, conv), (second, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                parent.add_module(first, nn.utils.fuse_conv_bn_eval(conv, norm))
                parent.add_module(second, nn.Identity())
    return model


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    model = folded(model.eval())
    guesses = torch.cat(
        [model(read(x.permute(0, 3, 1, 2))).argmax(1) for x in images.split(128 if images.is_cpu else 2000)]
    )
    return float((guesses == labels).float().mean())


def read(x: Tensor) -> Tensor:
    """No window of `simple-cnn` depends on the last two rows and columns."""
    return x[..., :30, :30].contiguous(memory_format=torch.channels_last) if STUDY.architecture == "simple-cnn" else x


def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(read(x)), y)


def replaying(step: Callable[[Tensor], None], example: Tensor) -> Callable[[Tensor], None]:
    batch, side, graph = example.clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(batch)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step(batch)

    def replay(chosen: Tensor) -> None:
        batch.copy_(chosen)
        graph.replay()

    return replay


def trial(choice: Choice, seed: int) -> float:
    return scores(choice, seed, 0.001)[1]


def scores(choice: Choice, seed: int, rate: float) -> tuple[float, float]:
    """A trial's best validation accuracy, and its test accuracy at that epoch."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    images, labels = resident("train")
    held, train = torch.randperm(len(labels), device=STUDY.device).tensor_split([round(VALIDATION * len(labels))])
    model = network(STUDY, images.shape[1:], partial(pool_for, choice, Pool), Tanh)
    for layer in model.modules():
        if type(layer) is nn.Conv2d and (layer.kernel_size, layer.padding, layer.groups) == ((3, 3), (1, 1), 1):
            layer.__class__ = Conv
    model = model.to(memory_format=torch.channels_last).to(STUDY.device).train()
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True, capturable=images.is_cuda)

    def step(batch: Tensor, loss: Callable[..., Tensor] = loss) -> None:
        x = images[batch].permute(0, 3, 1, 2)
        optimizer.zero_grad()
        loss(model, augmented(x) if STUDY.augment else x, labels[batch]).backward()
        optimizer.step()

    fast: Callable[[Tensor], None] = step
    if sys.argv[3] == "compiled":
        fast = partial(step, loss=torch.compile(loss, dynamic=False))
    if images.is_cuda:
        fast = replaying(fast, train[: STUDY.batch_size])
    best, weights = -1.0, model.state_dict()
    for _ in range(STUDY.epochs):
        model.train()
        for batch in train[torch.randperm(len(train), device=STUDY.device)].split(STUDY.batch_size):
            (fast if len(batch) == STUDY.batch_size else step)(batch)  # a short last batch is not worth compiling
        if (score := accuracy(model, images[held], labels[held])) > best:
            best, weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return best, accuracy(model, *resident("test"))


def in_processes(call: Callable[..., Any], trials: Sequence[Sequence[Any]], together: int) -> tuple[list[Any], float]:
    """The results of a process for each core, and the seconds that they took."""
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as processes:
        start = time.perf_counter()
        return processes.starmap(call, trials, chunksize=together), time.perf_counter() - start


if __name__ == "__main__":
    trials = [(choice, seed) for choice in STUDY.operators for seed in range(STUDY.seeds)]
    if STUDY.device == "cuda":
        trial(*trials[0])  # keeps CUDA's start out of the seconds that are scaled up
        start = time.perf_counter()
        accuracies, seconds = [trial(*each) for each in trials], time.perf_counter() - start
    else:
        # Consecutive trials share an operator, so a process compiles only the operators that it trains.
        accuracies, seconds = in_processes(trial, trials, STUDY.seeds if sys.argv[3] == "compiled" else 1)
    print(json.dumps({"accuracies": accuracies, "seconds": seconds}))
