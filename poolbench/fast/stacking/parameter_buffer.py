"""A cohort's weights as one matrix with a row for each trial, so that an optimiser step is one call."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_ALIGNMENT = 16


class ParameterBuffer:
    """Moves each trial's trainable parameters into its row. They stay usable, as views."""

    def __init__(self, weights: Sequence[Sequence[nn.Parameter]], like: Tensor, channels_last: bool = False) -> None:
        self._channels_last = channels_last
        rows = [[weight for weight in row if weight.requires_grad] for row in weights]
        sizes = [[weight.numel() + -weight.numel() % _ALIGNMENT for weight in row] for row in rows]
        self.widths = [sum(row) for row in sizes]
        self.values = like.new_zeros(len(rows), max(self.widths))
        self.gradients = torch.zeros_like(self.values)
        self._starts: dict[int, int] = {}
        self.gradient_places: dict[int, Tensor] = {}
        """By the identity of each parameter, the part of `gradients` that is its own."""
        self.leaves: dict[int, tuple[Tensor, Tensor]] = {}
        """What autograd differentiates, each with the place where its gradient goes."""
        for trial, row in enumerate(rows):
            for weight, start in zip(row, itertools.accumulate(sizes[trial], initial=0), strict=False):
                self._starts[id(weight)] = start
                weight.data = self.column(self.values, weight)[trial].copy_(weight.detach())
                self.gradient_places[id(weight)] = self.column(self.gradients, weight)[trial]
                self.leaves[id(weight)] = weight, self.gradient_places[id(weight)]

    def column(self, matrix: Tensor, weight: Tensor) -> Tensor:
        """The part of every row that lies where `weight` does, shaped M × the weight's shape."""
        flat = matrix.narrow(1, self._starts[id(weight)], weight.numel())
        if self._channels_last and weight.dim() == 4:
            return flat.view(-1, *weight.permute(0, 2, 3, 1).shape).permute(0, 1, 4, 2, 3)
        return flat.view(-1, *weight.shape)

    def stack(self, weights: Sequence[Tensor]) -> Tensor:
        """The trials' copies of one weight as one leaf, which takes their place."""
        leaf = self.column(self.values, weights[0]).detach().requires_grad_()
        for weight in weights:
            del self.leaves[id(weight)]
        self.leaves[id(leaf)] = leaf, self.column(self.gradients, weights[0])
        return leaf
