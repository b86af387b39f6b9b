"""Resizes ordinary layers for what they receive, as torch's lazy layers size themselves."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from poolbench.network.random_streams import borrowed, stream_seed
from poolbench.network.recording import Recording

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
_LAYER_NORMS = (nn.LayerNorm, nn.RMSNorm)
_RESIZABLE = (nn.Linear, nn.Conv2d, nn.GroupNorm, *_BATCH_NORMS, *_LAYER_NORMS)

Sizes = dict[str, Any]
"""Attributes of a layer, such as `in_features`."""


def find_classifiers(recording: Recording) -> list[str]:
    """The paths of the layers that give the logits: those that are as wide, with no other such layer after them."""
    found = []
    for call in recording.module_calls:
        if isinstance(call.module, nn.Linear | nn.Conv2d) and len(call.module.weight) == recording.result.shape[-1]:
            last = call.outputs[0].producer
            later = recording.downstream(last) if last else []
            gives_logits = any(recording.result in each.outputs for each in (call, *later))
            if gives_logits and not any(each.name in ("linear", "conv2d") for each in later):
                found.append(call.path)
    return list(dict.fromkeys(found))


def output_sizes(classifier: nn.Module, outputs: int) -> Sizes:
    """The attribute that must change for a classifier to have this many outputs, if one must."""
    name = "out_features" if isinstance(classifier, nn.Linear) else "out_channels"
    return {} if getattr(classifier, name) == outputs else {name: outputs}


def resize(layer: Any, sizes: Sizes, seed: int, path: str) -> None:
    """Give a layer these sizes, and new weights that depend only on the seed, its path and its shape."""
    for name, size in sizes.items():
        setattr(layer, name, size)
    if isinstance(layer, nn.Linear):
        shape = [layer.out_features, layer.in_features]
    elif isinstance(layer, nn.Conv2d):
        shape = [layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size]
    elif isinstance(layer, _LAYER_NORMS):
        shape = list(layer.normalized_shape)
    else:
        shape = [layer.num_channels if isinstance(layer, nn.GroupNorm) else layer.num_features]
    for name in ("weight", "bias", "running_mean", "running_var"):
        if (old := getattr(layer, name, None)) is not None:
            new = torch.empty(shape if name == "weight" or isinstance(layer, _LAYER_NORMS) else shape[:1])
            setattr(layer, name, nn.Parameter(new) if isinstance(old, nn.Parameter) else new)
    if getattr(layer, "num_batches_tracked", None) is not None:
        layer.num_batches_tracked = torch.tensor(0)
    with borrowed(stream_seed(seed, "weights", path)):
        layer.reset_parameters()


@contextmanager
def resizing(model: nn.Module, seed: int, on_resize: Callable[[str, Sizes], None]) -> Iterator[None]:
    """In the block, a layer whose input has another width starts again at that width. `on_resize` may refuse."""

    def fit(path: str, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and (sizes := _sizes_for(layer, args[0])):
            on_resize(path, sizes)
            resize(layer, sizes, seed, path)

    with ExitStack() as hooks:
        for path, layer in model.named_modules():
            if isinstance(layer, _RESIZABLE) and not any(map(nn.parameter.is_lazy, layer.parameters())):
                hooks.enter_context(layer.register_forward_pre_hook(partial(fit, path)))
        yield


def _sizes_for(layer: Any, x: Tensor) -> Sizes:
    """The attributes that must change for the layer to take `x`."""
    sizes: Sizes = {}
    if isinstance(layer, nn.Linear):
        sizes["in_features"] = x.shape[-1]
    elif isinstance(layer, _LAYER_NORMS):
        is_channels_first = "2d" in type(layer).__name__  # as timm's and torchvision's LayerNorm2d
        sizes["normalized_shape"] = tuple(
            x.shape[1:2] if is_channels_first else x.shape[-len(layer.normalized_shape) :]
        )
    elif isinstance(layer, _BATCH_NORMS):
        sizes["num_features"] = x.shape[1]
    elif isinstance(layer, nn.GroupNorm):
        sizes["num_channels"] = x.shape[1]
    elif x.dim() == 4 and 1 < layer.groups == layer.in_channels == layer.out_channels:
        sizes = dict.fromkeys(["groups", "in_channels", "out_channels"], x.shape[1])
    elif x.dim() == 4:
        sizes["in_channels"] = x.shape[1]
    return {name: size for name, size in sizes.items() if getattr(layer, name) != size}
