"""A cohort's weights as one matrix with a row for each member, so that an optimiser step is one call."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_ALIGNMENT = 16


class ParameterBuffer:
    """Moves each member's parameters into its row. They stay usable, as views."""

    def __init__(self, rows: Sequence[Sequence[nn.Parameter]], like: Tensor, channels_last: bool = False) -> None:
        self._channels_last = channels_last
        ends = [
            list(itertools.accumulate((w.numel() + -w.numel() % _ALIGNMENT for w in row), initial=0)) for row in rows
        ]
        self.widths = [row[-1] for row in ends]
        self.values = like.new_zeros(len(rows), max(self.widths))
        self.gradients = torch.zeros_like(self.values)
        self._starts: dict[int, int] = {}
        self.leaves: dict[int, tuple[Tensor, Tensor]] = {}
        """What autograd differentiates, each with the place where its gradient goes."""
        for member, row in enumerate(rows):
            for weight, start in zip(row, ends[member], strict=False):
                self._starts[id(weight)] = start
                weight.data = self.column(self.values, weight)[member].copy_(weight.detach())
                self.leaves[id(weight)] = weight, self.column(self.gradients, weight)[member]

    def column(self, matrix: Tensor, weight: Tensor) -> Tensor:
        """The part of every row that lies where `weight` does, shaped M × the weight's shape."""
        flat = matrix.narrow(1, self._starts[id(weight)], weight.numel())
        if self._channels_last and weight.dim() == 4:
            return flat.view(-1, *weight.permute(0, 2, 3, 1).shape).permute(0, 1, 4, 2, 3)
        return flat.view(-1, *weight.shape)

    def stack(self, weights: Sequence[Tensor]) -> Tensor:
        """The members' copies of one weight as one leaf, which takes their place."""
        leaf = self.column(self.values, weights[0]).detach().requires_grad_()
        for weight in weights:
            del self.leaves[id(weight)]
        self.leaves[id(leaf)] = leaf, self.column(self.gradients, weights[0])
        return leaf
