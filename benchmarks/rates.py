"""How much of the machine's matrix-product rate a study reaches."""

import os
import timeit

import torch
from networks import network
from studies import VALIDATION, Study, arrays
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


def matrix_rate() -> float:
    """Operations a second in float32: one core's best, times the cores."""
    torch.set_num_threads(1)
    matrix = torch.randn(2048, 2048)
    return len(os.sched_getaffinity(0)) * 2 * 2048**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1))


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
