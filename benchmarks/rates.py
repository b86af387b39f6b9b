"""How much of the machine's matrix-product rate a study reaches."""

import os
import timeit

import torch
import torch.nn.functional as F
from networks import network
from studies import VALIDATION, Study, arrays
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


def matrix_rate() -> float:
    """Operations a second in float32: one core's best, times the cores.

    torch has one library for matrices and another for convolutions. On some CPUs the second is twice as fast.
    """
    torch.set_num_threads(1)
    matrix = torch.randn(1024, 1024)
    x, filters = (torch.randn(n, s, s, 128).permute(0, 3, 1, 2) for n, s in ((16, 34), (128, 3)))
    works = {2 * 1024**3: lambda: matrix @ matrix, 2 * 16 * 32**2 * filters.numel(): lambda: F.conv2d(x, filters)}
    best = max(count / min(timeit.repeat(work, number=1, repeat=20)) for count, work in works.items())
    return len(os.sched_getaffinity(0)) * best


def operations(study: Study) -> float:
    """In all of a study's convolutions and dense layers, counted as if every convolution were computed directly."""
    data = arrays(study)
    count, height, width, channels = data["x_train"].shape
    model = network(study, (height, width, channels), lambda w: nn.MaxPool2d(*w[:3], ceil_mode=w.ceil_mode))
    with FlopCounterMode(display=False) as counter:
        logits = model(torch.zeros(1, channels, height, width))
        forward = counter.get_total_flops()
        logits.sum().backward()
    epoch = count * ((1 - VALIDATION) * counter.get_total_flops() + VALIDATION * forward)
    return float(len(study.operators) * study.seeds * (study.epochs * epoch + len(data["x_test"]) * forward))
