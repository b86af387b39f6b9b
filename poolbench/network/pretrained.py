"""Puts pretrained weights into a model, and gives it images as those weights expect them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from poolbench.errors import InputError
from poolbench.network.freezing import is_within

_CLASSIFIER_NAMES = ("fc", "head", "heads", "classifier", "AuxLogits", "aux1", "aux2")
"""A file may hold these although the model lacks them."""


class Preprocess(nn.Module):
    """Repeats a grey image for a model that takes colour, and normalises it."""

    def __init__(self, model: nn.Module, channels: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
        self.repeats, self.normalises = channels == 1 and first is not None and first.in_channels == 3, bool(mean)
        if len(mean) not in (0, 1, 3 if self.repeats else channels):
            raise InputError(
                f"its mean and std are for {len(mean)} channels, and the images have {channels}: use grey or colour"
                " images with pretrained weights, or give weights, a mean and a std for these channels"
            )
        if self.normalises:
            self.mean = nn.Buffer(torch.tensor(mean)[:, None, None], persistent=False)
            self.std = nn.Buffer(torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.repeats:
            images = images.repeat(1, 3, 1, 1)
        return (images - self.mean) / self.std if self.normalises else images


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], classifiers: Sequence[str]) -> frozenset[str]:
    """Returns the names that were loaded. All must be there and fit, but a classifier may be for other classes."""
    own = {name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, Tensor)}
    misfits = [name for name, tensor in own.items() if name not in weights or weights[name].shape != tensor.shape]
    fresh = [path for path in classifiers if any(is_within(name, [path]) for name in misfits)]
    advice = "are the weights for this model, with these args and this input_size?"
    for name in misfits:
        if not (is_within(name, fresh) or name.endswith("num_batches_tracked")):
            found = f"is {tuple(weights[name].shape)} there" if name in weights else "is missing"
            raise InputError(
                f"the pretrained weights do not fit: {name}, of shape {tuple(own[name].shape)}, {found}; {advice}"
            )
    if extra := [name for name in weights if name not in own and not is_within(name, _CLASSIFIER_NAMES)]:
        raise InputError(f"the pretrained weights do not fit: the model has no {extra[0]}; {advice}")
    loaded = {name: weights[name] for name in own if name not in misfits and not is_within(name, fresh)}
    load_some(model, loaded)
    return frozenset(loaded)


def load_some(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Through the model's own `state_dict`, which carries the versions that some layers demand, as MNASNet does."""
    if tensors:
        state = model.state_dict()
        for name in state.keys() - tensors.keys():
            del state[name]
        state.update(tensors)
        model.load_state_dict(state, strict=False)
