"""What all trials of an unchanged or pretrained model share: its weights, and what a forward pass shows of it."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from poolbench.errors import InputError
from poolbench.network.finding import FoundPool, find_flattens, find_pools, only_sites, training_only_pools
from poolbench.network.freezing import (
    Part,
    find_backbone,
    is_within,
    keep_in_evaluation,
    named_stages,
    named_weights,
    recalling,
    set_weights,
)
from poolbench.network.pretrained import Preprocess, load_some, load_weights
from poolbench.network.python_state import is_library, is_library_component
from poolbench.network.random_streams import CPU, seed_everything, stream_seed
from poolbench.network.recording import Recording, Value, record
from poolbench.network.rerouting import Rerouted
from poolbench.network.sites import OWN_OPERATORS
from poolbench.network.sizing import Sizes, find_classifiers, output_sizes, resize, resizing
from poolbench.plugin import Architecture, PretrainedArchitecture, Site
from poolbench.plugin.architecture import is_head
from poolbench.plugin.local import import_code

_WORTH_COPYING, _MOST_COPIED = 10**7, 2 * 10**8
"""Weights. A larger model is built again, which spares the memory of a further copy."""
_MOST_KEPT = 2
_kept: dict[tuple[object, ...], "Prototype"] = {}


def build_model(architecture: Architecture, channels: int, outputs: int, seed: int) -> nn.Module:
    seed_everything(stream_seed(seed, "weights"), CPU)
    model = architecture.model_copy(deep=True).build(channels, outputs)
    model.eval()
    return model


def prototype_for(architecture: Architecture, shape: tuple[int, int, int], outputs: int) -> "Prototype | None":
    """For images of C×H×W. None for an architecture that is written around sites and starts from scratch."""
    if not architecture.needs_recording:
        return None
    options = architecture if isinstance(architecture, PretrainedArchitecture) else None
    # Code that was edited is imported as a new module, and a file that was written again has a new time.
    code = type(architecture), *map(import_code, architecture.user_code())
    written = options.weights_file().stat().st_mtime_ns if options and options.pretrained else None
    key = (*code, repr(architecture), written, shape, outputs)
    _kept[key] = _kept.pop(key) if key in _kept else Prototype(architecture, shape, outputs)
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    return _kept[key]


class Prototype:
    """The model, built once with any pretrained weights. It is never trained."""

    def __init__(self, architecture: Architecture, shape: tuple[int, int, int], outputs: int) -> None:
        options = architecture if isinstance(architecture, PretrainedArchitecture) else None
        self._architecture, self._channels, self._outputs = architecture, shape[0], outputs
        self._last_built: tuple[int, nn.Module] | None = None
        self._model = model = self._built(seed=0)
        mean, std = (options.mean or (), options.std or ()) if options else ((), ())
        self.preprocess = Preprocess(model, shape[0], mean, std)
        self._resized: dict[str, Sizes] = {}
        """The layers that were written for other images or other classes."""
        evaluating, training = self._record(shape)

        pools = find_pools(model, evaluating)
        self.classifiers = find_classifiers(evaluating)
        self.backbone = find_backbone(model, evaluating, self.classifiers, self._head(pools, evaluating))
        pools += training_only_pools(model, training, pools)
        self.pools = pools if architecture.finds_pools else only_sites(pools)
        self.flattens = find_flattens(model, evaluating)
        last = evaluating.result.producer
        self.returns_probabilities = bool(last) and last.name in ("softmax", "sigmoid")

        for path in self.classifiers:
            if sizes := output_sizes(model.get_submodule(path), outputs):
                resize(model.get_submodule(path), sizes, 0, path)
                self._resized[path] = self._resized.get(path, {}) | sizes
        self.pretrained = frozenset[str]()
        """The names of the tensors that came from a file."""
        if options and options.pretrained:
            self.pretrained = load_weights(model, options.weights(), self.classifiers)
        stages = options.freeze if options else False
        self.frozen = self.backbone if stages is True else named_stages(model, stages) if stages else Part()
        self._shared: dict[tuple[torch.device, torch.dtype | None], dict[str, nn.Parameter]] = {}
        self._stage_results: dict[str, tuple[Tensor, Tensor]] = {}
        self.is_library_code = _is_library_code(architecture, model)

    def new_model(self, seed: int) -> nn.Module:
        """A trial's own model. What is neither pretrained nor frozen starts from the seed."""
        weights, shared = named_weights(self._model), self.frozen_weights(CPU)
        from_seed = [path for path in weights if path not in self.pretrained and path not in shared]
        # A copy is quicker than building, but a closure in users' code would still refer to the original's layers.
        is_given = (self.pretrained or shared) and all(is_within(path, self.classifiers) for path in from_seed)
        if is_given and self.is_library_code:
            model = copy.deepcopy(self._model, {id(weights[path]): weight for path, weight in shared.items()})
            for path in (path for path in self.classifiers if f"{path}.weight" in from_seed):
                resize(model.get_submodule(path), {}, seed, path)
        else:
            model = self._built(seed)
            for path, sizes in self._resized.items():
                resize(model.get_submodule(path), sizes, seed, path)
            given = {
                name: tensor
                for name, tensor in self._model.state_dict().items()
                if name in self.pretrained or name.rpartition(".")[0] in self.frozen.modules
            }
            load_some(model, given)
            set_weights(model, shared)
        for path in self.frozen.modules:
            keep_in_evaluation(model.get_submodule(path))
        return model

    def _built(self, seed: int) -> nn.Module:
        """A trial, its twin and its checks all start from one seed, and drawing many weights takes seconds."""
        if self._last_built and self._last_built[0] == seed:
            return copy.deepcopy(self._last_built[1])
        model = build_model(self._architecture, self._channels, self._outputs, seed)
        weights = sum(weight.numel() for weight in model.parameters() if not nn.parameter.is_lazy(weight))
        is_drawn = not getattr(self._architecture, "pretrained", False)
        if is_drawn and _WORTH_COPYING <= weights <= _MOST_COPIED and _is_library_code(self._architecture, model):
            self._last_built = seed, copy.deepcopy(model)
        return model

    def frozen_weights(self, device: torch.device, dtype: torch.dtype | None = None) -> dict[str, nn.Parameter]:
        """By path. Any number of trials hold these same tensors."""
        if (device, dtype) not in self._shared:
            weights = {path: each for path, each in named_weights(self._model).items() if path in self.frozen.weights}
            moved = {
                each: nn.Parameter(each.detach().to(device, dtype if each.is_floating_point() else None), False)
                for each in set(weights.values())
            }
            self._shared[device, dtype] = {path: moved[each] for path, each in weights.items()}
        return self._shared[device, dtype]

    def sizing_quickly(self, model: Rerouted) -> AbstractContextManager[None]:
        """Every trial sizes its layers on the same images, so a library's frozen stages need compute them only once."""
        stages, callers = dict[str, nn.Module](), model.callers()
        for path, stage in model.model.named_modules() if self.is_library_code else ():
            is_whole = (
                path in self.frozen.modules and not is_within(path, stages) and any(True for _ in stage.parameters())
            )
            if is_whole and not any(isinstance(each, Site) or each in callers for each in stage.modules()):
                stages[path] = stage
        return recalling(stages, self._stage_results)

    def _record(self, shape: tuple[int, int, int]) -> tuple[Recording, Recording]:
        """A pass in evaluation and one in training, with the model's own pooling."""
        model, images = self._model, self.preprocess(torch.rand(2, *shape))
        with _own_pooling(model):
            with resizing(model, 0, self._resized.__setitem__):
                evaluating = record(model, images.clone())
            buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
            model.train()
            training = record(model, images)
            model.eval()
            for name, buffer in buffers.items():
                model.get_buffer(name).data = buffer
        for mode, recording in (("", evaluating), (" in training too", training)):
            if not isinstance(recording.result, Value):
                raise InputError(f"it must return one tensor of logits{mode}, not a {type(recording.result).__name__}")
        return evaluating, training

    def _head(self, pools: list[FoundPool], recording: Recording) -> int:
        """The number of the call at which the backbone ends: the head's, or else the classifier's."""
        heads = [pool.position for pool in pools if is_head(pool.name)]
        classifiers = [call.start for call in recording.module_calls if call.path in self.classifiers]
        return max(heads) if heads else min(classifiers, default=len(recording.calls))


def _is_library_code(architecture: Architecture, model: nn.Module) -> bool:
    return is_library_component(architecture) and all(is_library(type(each).__module__) for each in model.modules())


@contextmanager
def _own_pooling(model: nn.Module) -> Iterator[None]:
    sites = [module for module in model.modules() if isinstance(module, Site)]
    for site in sites:
        site.operator = OWN_OPERATORS[site.default].build(1, site.geometry)
    yield
    for site in sites:
        del site.operator
