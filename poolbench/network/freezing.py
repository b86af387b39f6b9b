"""Keeps part of a model fixed: its weights do not train, and it stays in evaluation mode.

Evaluation mode holds BatchNorm's statistics still and turns dropout off, so a frozen stage is a fixed function.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from poolbench.errors import InputError, suggestion
from poolbench.network.recording import Recording
from poolbench.plugin import Site


@dataclass(frozen=True)
class Part:
    """Some of a model's modules and weights, by their paths."""

    modules: frozenset[str] = frozenset()
    weights: frozenset[str] = frozenset()


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """A weight that layers share is listed under each of its names."""
    return dict(model.named_parameters(remove_duplicate=False))


def is_within(path: str, stages: Collection[str]) -> bool:
    return any(path == stage or path.startswith(f"{stage}.") for stage in stages)


def named_stages(model: nn.Module, stages: Sequence[str]) -> Part:
    modules, weights = [path for path, _ in model.named_modules() if path], named_weights(model)
    for stage in stages:
        if stage not in modules and stage not in weights:
            known = {path for path in (*modules, *weights) if path.count(".") == stage.count(".")}
            raise InputError(f"freeze: the model has no stage {stage!r}: {suggestion(stage, known)}")
    return Part(*(frozenset(path for path in paths if is_within(path, stages)) for paths in (modules, weights)))


def find_backbone(model: nn.Module, recording: Recording, classifiers: Sequence[str], head: int) -> Part:
    """All that is done with by the time of the head, which is call number `head`, but for the classifiers."""
    late_modules = {call.module for call in recording.module_calls if call.stop > head or call.start >= head}
    late_weights = {id(value.constant) for call in recording.calls[head:] if call.outputs for value in call.inputs}
    modules = [
        path
        for path, module in model.named_modules()
        if path and module not in late_modules and not any(is_within(each, [path]) for each in classifiers)
    ]
    weights = [
        path
        for path, weight in named_weights(model).items()
        if id(weight) not in late_weights and not is_within(path, classifiers)
    ]
    return Part(frozenset(modules), frozenset(weights))


def set_weights(model: nn.Module, weights: Mapping[str, nn.Parameter]) -> None:
    for path, weight in weights.items():
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, weight)


def keep_in_evaluation(module: nn.Module) -> None:
    if not isinstance(module, Site):
        vars(module)["train"] = _StayInEvaluation(module)
        module.training = False


@contextmanager
def recalling(stages: Mapping[str, nn.Module], known: dict[str, tuple[Tensor, Tensor]]) -> Iterator[None]:
    """In the block, a frozen stage that gets the input that it is `known` to have had returns the same result."""

    def recall(path: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            return forward(*args, **kwargs)
        if path in known and torch.equal(known[path][0], args[0]):
            return known[path][1].clone()
        before, result = args[0].clone(), forward(*args)
        if isinstance(result, Tensor):
            known.setdefault(path, (before, result.clone()))
        return result

    with ExitStack() as stack:
        for path, stage in stages.items():
            vars(stage)["forward"] = partial(recall, path, stage.forward)
            stack.callback(vars(stage).pop, "forward")
        yield


class _StayInEvaluation:
    """Stands in for a module's `train`. Its children still get the mode, since a site may be among them."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.module).train(self.module, mode)
        self.module.training = False
        return self.module
