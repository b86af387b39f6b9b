"""Reads one recorded call as a pool: what it computes, over which windows, and how a site can stand in for it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from poolbench.network.recording import Call, Recording, Value
from poolbench.network.rerouting import Route, token_grid
from poolbench.plugin import Geometry

Kind = Literal["max", "avg", "scaled avg", "lp", "sum", "class-token", "flatten"]
"""A scaled average divides by another number than that of its values, as when it counts the padding."""
GLOBAL = Geometry(output_size=1)

_WINDOW_ARGUMENTS = {
    "max_pool2d": ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    "avg_pool2d": ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"),
    "lp_pool2d": ("norm_type", "kernel_size", "stride", "ceil_mode"),
}
_REDUCTIONS: dict[str, Kind] = {"mean": "avg", "amax": "max", "max": "max", "sum": "sum"}
_LAYOUTS = {
    (4, 0, (2, 3)): "NCHW",
    (4, 0, (1, 2)): "NHWC",
    (3, 0, (1,)): "NLC",
    (3, 0, (2,)): "NCL",
    (3, 1, (0,)): "LNC",
}
"""By the number of axes, the batch's axis, and the axes that are pooled. L counts tokens."""
_MOST_PREFIX_TOKENS = 16


@dataclass(frozen=True)
class PoolCall:
    call: Call
    kind: Kind
    source: Value
    """What is pooled."""
    geometry: Geometry | None = None
    route: Route | None = None
    obstacle: str | None = None
    """Why no operator can take its place."""
    is_explicit: bool = True
    """A pooling function. A mean, an index or a reshape pools only in the right surroundings."""


def read_pool(call: Call, recording: Recording, modules: Mapping[str, nn.Module]) -> PoolCall | None:
    """None if the call does not look like a pool."""
    if not (call.place and call.outputs and call.inputs and call.inputs[0].from_images):
        return None
    if call.name in _REDUCTIONS:
        return _reduction(call, recording)
    if call.name in ("__getitem__", "select"):
        return _token(call, recording, modules)
    if call.name in ("flatten", "view", "reshape"):
        return _flatten(call)
    if "_pool" in call.name:
        return _pooling_function(call, recording)
    return None


def _arguments(call: Call, names: Sequence[str]) -> dict[str, Any]:
    """By name, leaving out the tensor that comes first."""
    return dict(zip(names, call.args[1:], strict=False)) | call.kwargs


def _sides(given: Any) -> tuple[Any, ...]:
    """Height and width, from a number or a sequence."""
    return (*given, *given)[:2] if isinstance(given, Sequence) else (given, given)


def _pooling_function(call: Call, recording: Recording) -> PoolCall:
    kind: Kind = "max" if "max" in call.name else "avg" if "avg" in call.name else "lp"
    pool, source = PoolCall(call, kind, call.inputs[0]), call.inputs[0]
    if len(call.outputs) > 1:
        return replace(pool, obstacle="it also returns the positions of its maxima")
    if call.name.endswith("pool1d") and len(source.shape) == 3 and call.outputs[0].shape[2] == 1:
        return replace(pool, geometry=GLOBAL, route=_route(call, call, "NCL", recording))
    if len(source.shape) != 4 or not call.name.endswith("pool2d"):
        return replace(pool, obstacle="it does not pool an N×C×H×W map")
    if call.name in _WINDOW_ARGUMENTS:
        return _windows(pool, recording)
    if not call.name.startswith("adaptive"):
        return replace(pool, obstacle="its windows lie at random")
    height, width = call.outputs[0].shape[2:]
    if height != width:
        return replace(pool, obstacle=f"its output is {height}×{width}, and a site's is square")
    return replace(pool, geometry=Geometry(output_size=height), route=_route(call, call, "NCHW", recording))


def _windows(pool: PoolCall, recording: Recording) -> PoolCall:
    call = pool.call
    given = _arguments(call, _WINDOW_ARGUMENTS[call.name])
    size, padding = _sides(given["kernel_size"]), _sides(given.get("padding", 0))
    stride = _sides(given.get("stride") or size)
    pool = replace(pool, route=_route(call, call, "NCHW", recording))
    counts_padding = any(padding) and given.get("count_include_pad", True)
    if pool.kind == "avg" and (counts_padding or given.get("divisor_override")):
        pool = replace(pool, kind="scaled avg")
    if _sides(given.get("dilation", 1)) != (1, 1):
        return replace(pool, obstacle="its windows are dilated")
    if any(pair[0] != pair[1] for pair in (size, stride, padding)):
        if size == pool.source.shape[2:] and padding == (0, 0):
            return replace(pool, geometry=GLOBAL)
        return replace(
            pool, obstacle=f"its windows ({size[0]}×{size[1]}, stride {stride[0]}×{stride[1]}) are not square"
        )
    geometry = Geometry(int(size[0]), int(stride[0]), int(padding[0]), bool(given.get("ceil_mode")))
    return _without_infinite_padding(replace(pool, geometry=geometry), geometry, recording)


def _without_infinite_padding(pool: PoolCall, geometry: Geometry, recording: Recording) -> PoolCall:
    """TensorFlow's "same" max pooling pads with −∞ first. An operator must see that as padding, not as values."""
    pad = pool.source.producer
    if not (pad and pad.name == "pad"):
        return pool
    given = _arguments(pad, ("pad", "mode", "value"))
    if math.isfinite(given.get("value") or 0):
        return pool
    sides: list[int] = [*given["pad"], 0, 0]
    left, top = sides[0], sides[2]
    source = pad.inputs[0]
    if left == top and 2 * (padding := geometry.padding + left) <= geometry.size:
        for ceil_mode in (False, True):
            same = replace(geometry, padding=padding, ceil_mode=ceil_mode)
            fits = min(source.shape[2:]) + 2 * padding >= geometry.size or ceil_mode
            if fits and tuple(map(same.output, source.shape[2:])) == pool.call.outputs[0].shape[2:]:
                return replace(pool, source=source, geometry=same, route=_route(pad, pool.call, "NCHW", recording))
    return replace(pool, obstacle="its rows and columns are padded differently")


def _reduced_axes(call: Call) -> tuple[int, ...]:
    given = _arguments(call, ("dim",))
    axes = given.get("dim", given.get("axis"))
    axes = [axes] if isinstance(axes, int) else axes if isinstance(axes, Sequence) else []
    return tuple(sorted(axis % max(len(call.inputs[0].shape), 1) for axis in axes))


def _batch_axis(value: Value, recording: Recording) -> int:
    images = recording.images.shape[0]
    return value.shape.index(images) if images in value.shape else -1


def _reduction(call: Call, recording: Recording) -> PoolCall | None:
    """A mean or a maximum over the spatial axes, at once or one after the other, or over tokens."""
    reads, axes, earlier = call, _reduced_axes(call), call.inputs[0].producer
    if earlier and earlier.name == call.name and len(earlier.inputs[0].shape) == 4:
        first = _reduced_axes(earlier)
        if len(first) == len(axes) == 1:
            dropped = len(call.inputs[0].shape) == 3 and axes[0] >= first[0]
            reads, axes = earlier, tuple(sorted([*first, axes[0] + 1 if dropped else axes[0]]))
    source = reads.inputs[0]
    if not (layout := _LAYOUTS.get((len(source.shape), _batch_axis(source, recording), axes))):
        return None
    route = _route(reads, call, layout, recording)
    if "L" in layout and earlier and (skipped := _skipped_tokens(earlier, layout)):
        route = replace(_route(earlier, call, layout, recording), prefix_tokens=skipped, has_class_token=True)
        source = earlier.inputs[0]
    elif "L" in layout:
        route = replace(route, has_class_token=_starts_with_learned_token(source, layout, recording))
    pool = PoolCall(call, _REDUCTIONS[call.name], source, GLOBAL, route, is_explicit=False)
    return replace(pool, obstacle="it is a sum, which no operator is on the scale of") if call.name == "sum" else pool


def _token_index(call: Call, layout: str) -> Any:
    """What indexes the tokens, in a call that leaves the other axes whole."""
    axis = layout.index("L")
    if len(call.inputs[0].shape) != 3:
        return None
    if call.name == "select":
        given = _arguments(call, ("dim", "index"))
        return given["index"] if given["dim"] % 3 == axis else None
    if call.name != "__getitem__":
        return None
    index = list(call.args[1]) if isinstance(call.args[1], tuple) else [call.args[1]]
    if Ellipsis in index:
        at = index.index(Ellipsis)
        index[at : at + 1] = [slice(None)] * (4 - len(index))
    others = index[:axis] + index[axis + 1 :]
    return index[axis] if axis < len(index) and all(each == slice(None) for each in others) else None


def _skipped_tokens(call: Call, layout: str) -> int:
    """k, if the call is `tokens[:, k:]`."""
    index = _token_index(call, layout)
    is_tail = isinstance(index, slice) and index.stop is None and index.step is None
    return max(index.start or 0, 0) if is_tail else 0


def _starts_with_learned_token(tokens: Value, layout: str, recording: Recording) -> bool:
    axis = layout.index("L")
    return any(
        call.name in ("cat", "concat", "concatenate")
        and len(call.outputs[0].shape) == 3
        and call.outputs[0].shape[axis] == tokens.shape[axis] != call.inputs[0].shape[axis]
        and call.outputs[0].from_images
        and not call.inputs[0].from_images
        for call in recording.calls
    )


def _token(call: Call, recording: Recording, modules: Mapping[str, nn.Module]) -> PoolCall | None:
    """A transformer takes its class token: `tokens[:, 0]`."""
    source = call.inputs[0]
    layout = {0: "NLC", 1: "LNC"}.get(_batch_axis(source, recording))
    if not layout or type(index := _token_index(call, layout)) is not int:
        return None
    pool = PoolCall(call, "class-token", source, is_explicit=False)
    count = source.shape[layout.index("L")]
    prefix = _prefix_tokens(call, count, recording, modules)
    if count <= prefix:
        return replace(pool, obstacle="the patch tokens do not reach it")
    if not 0 <= index < prefix:
        return replace(pool, obstacle=f"it takes token {index}, which is not a class token at the front")
    route = replace(
        _route(call, call, layout, recording), prefix_tokens=prefix, has_class_token=True, class_token=index
    )
    return replace(pool, geometry=GLOBAL, route=route)


def _prefix_tokens(call: Call, count: int, recording: Recording, modules: Mapping[str, nn.Module]) -> int:
    """How many class and register tokens precede the patches: as timm declares, or the fewest that leave a grid."""
    assert call.place
    declared = getattr(modules[call.place.module], "num_prefix_tokens", None)
    if isinstance(declared, int) and 0 < declared < count:
        return declared
    aspect = _aspect(recording)
    for prefix in range(1, min(count - 1, _MOST_PREFIX_TOKENS) + 1):
        height, width = token_grid(count - prefix, aspect)
        if abs(height - width * aspect) < 1 and (height > 1 or prefix == 1):
            return prefix
    return 1


def _flatten(call: Call) -> PoolCall | None:
    source = call.inputs[0]
    if len(source.shape) != 4 or call.outputs[0].shape != (source.shape[0], math.prod(source.shape[1:])):
        return None
    assert call.place
    layout = "NHWC" if source.producer and source.producer.name == "permute" else "NCHW"
    return PoolCall(call, "flatten", source, GLOBAL, Route(call.place, call.place, layout, "NC"), is_explicit=False)


def _aspect(recording: Recording) -> float:
    return recording.images.shape[2] / recording.images.shape[3]


def _route(reads: Call, returns: Call, layout: str, recording: Recording) -> Route:
    assert reads.place
    assert returns.place
    axes = len(returns.outputs[0].shape)
    if axes == len(layout):
        output = layout
    elif axes == 2:
        output = "NC"
    else:
        output = layout.replace("W", "")
    return Route(reads.place, returns.place, layout, output, aspect=_aspect(recording))
