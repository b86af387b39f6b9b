"""Compares a step on the GPU with the CPU's. The audit cannot see a fault that torch's own CUDA kernels have."""

import itertools
from functools import partial

from poolbench.fast.agreement import disagreement
from poolbench.fast.audit import STRIKES, Twin
from poolbench.network.random_streams import CPU
from poolbench.training.batches import Batches
from poolbench.training.trial_state import TrialState

_IMAGES = 4
_checked: set[str] = set()
"""The networks that have passed in this process."""


def check_against_cpu(trial: TrialState, batches: Batches) -> None:
    """Raise if ordinary PyTorch gives other outputs or gradients on the trial's device than on the CPU.

    The two devices draw different random numbers, so the step is taken in evaluation mode.
    """
    if (name := repr((trial.spec, trial.training.precision))) in _checked:
        return
    on_device, on_cpu, problem = Twin(trial), Twin(trial, CPU), None
    for batch in itertools.islice(batches.training(0), STRIKES):
        images, targets = (each[:_IMAGES] for each in batch)
        on_device.follow(trial)
        on_cpu.follow(trial)
        found = on_device.run(images, targets, training=False)
        reference = partial(on_cpu.run, images.cpu(), targets.cpu(), training=False)
        problem = disagreement(found, reference(), partial(reference, nudge=True), on_device.rounding, {})
        if not problem or on_device.drew_random_numbers():
            _checked.add(name)
            return
    raise RuntimeError(
        f"torch computes this network differently on the GPU than on the CPU ({problem and problem.description}):"
        " upgrade torch, or use --device cpu"
    )
