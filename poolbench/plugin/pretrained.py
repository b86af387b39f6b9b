"""An architecture that can start from trained weights, and keep some of them fixed."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from pydantic import PositiveFloat, model_validator
from safetensors.torch import load_file
from torch import Tensor

from poolbench.errors import InputError, describe, describe_briefly
from poolbench.files import file_digest
from poolbench.plugin.architecture import Architecture

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
"""What DataParallel and torch.compile put before every name."""


class Inputs(NamedTuple):
    """The images that weights were trained on: their side, and each channel's mean and deviation on a scale of 0…1."""

    size: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


class PretrainedArchitecture(Architecture):
    """Subclasses define `build`, which loads nothing, and `download` and `inputs` if there are published weights."""

    pretrained: bool | Path = False
    """`true` for the library's weights, or a `.safetensors`, `.pt` or `.pth` file."""
    freeze: bool | tuple[str, ...] = False
    """`true` for all before the head, or the names of the stages to freeze."""
    mean: tuple[float, ...] | None = None
    """Subtracted from each channel of the pixels in 0…1; by default as the pretrained weights expect."""
    std: tuple[PositiveFloat, ...] | None = None
    """What each channel is then divided by."""

    @model_validator(mode="after")
    def _fill_in_inputs(self) -> Self:
        if isinstance(self.pretrained, Path) and not self.pretrained.is_file():
            raise ValueError(f"pretrained: there is no file at {self.pretrained}")
        for name, value in zip(("input_size", "mean", "std"), self.inputs(), strict=True):
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        if len(self.mean or ()) != len(self.std or ()):
            raise ValueError("give mean and std together, each with one value for each channel")
        return self

    @property
    def needs_recording(self) -> bool:
        return self.finds_pools or bool(self.pretrained or self.freeze or self.mean)

    def inputs(self) -> Inputs:
        """The defaults of `input_size`, `mean` and `std`."""
        return Inputs()

    def download(self) -> Path:
        """The file of the published weights, fetched if this machine does not have it yet."""
        raise InputError("it has no published weights: set pretrained to a file")

    def weights_file(self) -> Path:
        return self.pretrained if isinstance(self.pretrained, Path) else self.download()

    def weights(self) -> dict[str, Tensor]:
        """The pretrained weights, under the names that the built model has for them."""
        return read_weights(self.weights_file())

    def fingerprint(self) -> str | None:
        # A file that a parameter names is in the key already.
        return file_digest(self.download()) if self.pretrained is True else None


def download_failure(address: str, error: Exception) -> InputError:
    cause = describe_briefly(error)
    return InputError(
        f"cannot download the pretrained weights ({cause}). Check the connection and run again, or fetch {address}"
        " on another machine and set pretrained to that file"
    )


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors in a safetensors file, a saved `state_dict`, or a checkpoint that holds one. No code is run."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path.name} is not a file of plain tensors, and loading anything else could run code: save the weights"
            " with torch.save(model.state_dict(), …), or as safetensors"
        ) from error
    except Exception as error:  # each format's reader has errors of its own
        raise InputError(f"cannot read weights from {path} ({describe(error)}): fetch or save it again") from error
    weights = _state_dict(content)
    if not weights:
        raise InputError(f"{path.name} holds no state_dict: save the weights with torch.save(model.state_dict(), …)")
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    return weights


def _state_dict(content: Any) -> dict[str, Tensor]:
    if not isinstance(content, Mapping):
        return {}
    inner = next((content[key] for key in _CHECKPOINT_KEYS if isinstance(content.get(key), Mapping)), content)
    return {str(name): value for name, value in inner.items() if isinstance(value, Tensor)}
