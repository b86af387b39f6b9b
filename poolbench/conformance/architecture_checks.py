"""Checks of an architecture."""

import torch

from poolbench.conformance.findings import CheckFailure, Limitation
from poolbench.conformance.operator_under_test import close, shown, spread_values
from poolbench.errors import InputError
from poolbench.fast.eligibility import examine
from poolbench.fast.paths import STACKING
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.operators.attention import Lip
from poolbench.operators.standard import Max
from poolbench.plugin import Architecture, Operator
from poolbench.recipe.sections import Pool


def _spec(architecture: Architecture, operator: Operator | None = None, channels: int = 3, **pool: int) -> NetworkSpec:
    side, classes = architecture.input_size or 32, 2 if architecture.output == "sigmoid" else 5
    return NetworkSpec(architecture, Pool.model_validate(pool), operator or Max(), (channels, side, side), classes)


def builds(architecture: Architecture) -> None:
    for channels in (3, 1):
        try:
            assemble(_spec(architecture, channels=channels), seed=0)
        except InputError as error:
            raise CheckFailure(
                f"With {channels} channels, {error}", "Use `channels`, `outputs` and a `Site`"
            ) from error


def sizes_itself(architecture: Architecture) -> None:
    for size in (1, 3):
        try:
            assemble(_spec(architecture, output_size=size), seed=0)
        except InputError as error:
            raise CheckFailure(
                f"With a {size}×{size} output at the last site, {error}", "After a site, use LazyConv2d and LazyLinear"
            ) from error


def same_start(architecture: Architecture) -> None:
    ours, theirs = (assemble(_spec(architecture, operator), seed=0).parameters()[0] for operator in (Max(), Lip()))
    for a, b in zip(ours, theirs, strict=True):
        if not torch.equal(a, b):
            raise CheckFailure(
                f"One seed starts a weight at {shown(a)}, and then at {shown(b)}",
                "Draw starting weights from torch's default generator, and do not seed it yourself",
            )


def weights_train(architecture: Architecture) -> None:
    spec = _spec(architecture)
    model = assemble(spec, seed=0).model.train()
    model(spread_values(2, *spec.shape)).square().sum().backward()
    if idle := [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None]:
        raise CheckFailure(
            f"On 2 images the weight {idle[0]} gets no gradient", "Use the layer in `forward`, or remove it"
        )


@torch.no_grad()
def steady_in_evaluation(architecture: Architecture) -> None:
    spec = _spec(architecture)
    model, x = assemble(spec, seed=0).model, spread_values(3, *spec.shape)
    if not close(first := model(x[:2])[0], second := model(x[::2])[0]):
        raise CheckFailure(
            f"In evaluation one image gives {shown(first)}, and in another batch {shown(second)}",
            "Pass `training=self.training` to functional dropout, and reduce over no batch axis",
        )


def stacks(architecture: Architecture) -> None:
    if reason := examine(_spec(architecture), for_gpu=False).ruled_out.get(STACKING):
        raise Limitation(
            f"Its trials will train one at a time ({reason})",
            "To train them together, use layers that torch.fx can trace, with no state, hooks or grad modes",
        )


CHECKS = [builds, sizes_itself, same_start, weights_train, steady_in_evaluation, stacks]
