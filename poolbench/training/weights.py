"""A trained network as an .npz file of plain arrays."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poolbench.errors import InputError
from poolbench.network.assembly import Network, NetworkSpec
from poolbench.network.random_streams import generator
from poolbench.network.saved_state import PythonState
from poolbench.training.trial_state import TrialState

_EXTRA = "poolbench/"
"""Starts the names of what a `state_dict` leaves out."""
NORMALIZATION = f"{_EXTRA}normalization"
_PROBE = f"{_EXTRA}probe"
"""The trained network's outputs for fixed images, where it has Python state that the archive cannot hold."""
_PROBE_TOLERANCE = 5e-3
"""As a share of the largest output. It allows for a network that was trained on a GPU, with TF32."""


def weights_archive(trial: TrialState, channel_statistics: Tensor | None) -> bytes:
    """The `state_dict` without the frozen weights, which are the architecture's, and all else that predicting needs."""
    state, frozen = trial.network.model.state_dict(keep_vars=True), trial.network.frozen()
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor) and value not in frozen}
    extra = {name: value for name, value in trial.network.tensors().items() if name not in tensors}
    saved = trial.python_state.save()
    tensors |= {_EXTRA + name: value for name, value in (extra | saved.arrays).items()}
    if saved.left_out:
        tensors[_PROBE] = _probe(trial.network, trial.spec)
    if channel_statistics is not None:
        tensors[NORMALIZATION] = channel_statistics
    arrays: dict[str, Any] = {name: value.detach().contiguous().cpu().numpy() for name, value in tensors.items()}
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def read_archive(content: bytes) -> dict[str, Tensor]:
    with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
        return {name: torch.from_numpy(archive[name]) for name in archive}


def load_archive(network: Network, spec: NetworkSpec, archive: Mapping[str, Tensor]) -> None:
    """Into a network that has just been assembled. Raises `LookupError` if the archive is another network's."""
    tensors = {name.removeprefix(_EXTRA): value for name, value in archive.items()}
    if any(tensors[name].shape != own.shape for name, own in network.tensors().items()):
        raise LookupError("the shapes differ")
    PythonState(network.model).load(tensors)
    network.load(tensors)
    if (trained := archive.get(_PROBE)) is None:
        return
    if not torch.allclose(_probe(network, spec), trained, rtol=0, atol=_PROBE_TOLERANCE * float(trained.abs().max())):
        raise InputError(
            "the trained network's predictions depend on Python objects that a file of weights cannot hold: keep that"
            " state in numbers, tensors or buffers, and run the study again"
        )


@torch.no_grad()
def _probe(network: Network, spec: NetworkSpec) -> Tensor:
    images = torch.rand(4, *spec.shape, generator=generator("probe")).to(next(network.model.parameters()))
    logits: Tensor = network.model.eval()(images)
    return logits
