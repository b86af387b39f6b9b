"""A trained network as an .npz file of plain arrays."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poolbench.network.assembly import Network
from poolbench.network.saved_state import NotPlainData, PythonState
from poolbench.training.trial_state import TrialState

_EXTRA = "poolbench/"
"""Starts the names of what a `state_dict` leaves out."""
NORMALIZATION = f"{_EXTRA}normalization"


def weights_archive(trial: TrialState, channel_statistics: Tensor | None) -> bytes:
    """The `state_dict` without the frozen weights, which are the architecture's, and all else that predicting needs."""
    state, frozen = trial.network.model.state_dict(keep_vars=True), trial.network.frozen()
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor) and value not in frozen}
    extra = {name: value for name, value in trial.network.tensors().items() if name not in tensors}
    with suppress(NotPlainData):
        extra |= trial.python_state.save()
    tensors |= {_EXTRA + name: value for name, value in extra.items()}
    if channel_statistics is not None:
        tensors[NORMALIZATION] = channel_statistics
    arrays: dict[str, Any] = {name: value.detach().contiguous().cpu().numpy() for name, value in tensors.items()}
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def read_archive(content: bytes) -> dict[str, Tensor]:
    with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
        return {name: torch.from_numpy(archive[name]) for name in archive}


def load_archive(network: Network, archive: Mapping[str, Tensor]) -> None:
    """Into a network that has just been assembled. Raises `LookupError` if the archive is another network's."""
    tensors = {name.removeprefix(_EXTRA): value for name, value in archive.items()}
    if any(tensors[name].shape != own.shape for name, own in network.tensors().items()):
        raise LookupError("the shapes differ")
    PythonState(network.model).load(tensors)
    network.load(tensors)
