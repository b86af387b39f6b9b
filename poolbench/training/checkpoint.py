"""A cohort's state at an epoch's end, as plain arrays. Random streams restart each epoch, so none is saved."""

import sys
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poolbench.files import replacing
from poolbench.training.trial_state import TrainingState, TrialState

_OPTIMIZER = "optimizer:"


def save(path: Path, trials: Sequence[TrialState]) -> None:
    """Nothing is written if a trial holds state that arrays cannot. After a kill, such a trial starts again."""
    arrays: dict[str, Any] = {}
    for number, trial in enumerate(trials):
        progress = torch.frombuffer(bytearray(trial.progress.model_dump_json().encode()), dtype=torch.uint8)
        saved = trial.python_state.save()
        if saved.left_out:
            return
        parts = {"progress": {"json": progress}, "network": trial.network.tensors() | saved.arrays, "best": trial.best}
        parts |= {_OPTIMIZER + name: state for name, state in trial.optimizer_state.items()}
        for part, tensors in parts.items():
            if any(tensor.dtype == torch.bfloat16 for tensor in tensors.values()):  # NumPy has no such type
                return
            arrays |= {f"{number}|{part}|{name}": tensor.cpu().numpy() for name, tensor in tensors.items()}
    with replacing(path) as file:
        np.savez(file, **arrays)


def restore(path: Path, trials: Sequence[TrialState]) -> None:
    """Continue from the checkpoint, if there is a whole one."""
    saved = [defaultdict[str, dict[str, Tensor]](dict) for _ in trials]
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            for key in archive:
                number, part, name = key.split("|", 2)
                saved[int(number)][part][name] = torch.from_numpy(archive[key]).to(trials[0].device)
        texts = [parts["progress"]["json"].cpu().numpy().tobytes() for parts in saved]
        progresses = list(map(TrainingState.model_validate_json, texts))
    except FileNotFoundError:
        return
    except (OSError, ValueError, EOFError, LookupError, zipfile.BadZipFile):
        print(f"{path} is damaged: its trials start again", file=sys.stderr)
        return
    for trial, parts, progress in zip(trials, saved, progresses, strict=True):
        trial.load(parts["network"])
        trial.progress, trial.best = progress, parts["best"]
        weights = dict(trial.network.model.named_parameters())
        for name in (part.removeprefix(_OPTIMIZER) for part in parts if part.startswith(_OPTIMIZER)):
            state = parts[_OPTIMIZER + name]
            trial.optimizer_state[name] = {key: _laid_out_as(weights.get(name), each) for key, each in state.items()}


def _laid_out_as(weight: Tensor | None, moment: Tensor) -> Tensor:
    """Fused optimisers pair a weight with its moments by their places in memory."""
    return moment if weight is None or weight.shape != moment.shape else torch.empty_like(weight.data).copy_(moment)
