"""Builds a network once before any training, to learn its shapes, its size and the fast paths that are open to it."""

import torch
from pydantic import BaseModel, ConfigDict

from poolbench.errors import InputError
from poolbench.fast.eligibility import Eligibility, FrontInfo, examine
from poolbench.files import digest
from poolbench.network.assembly import Network, NetworkSpec, OperatorError, SwappedSite, assemble
from poolbench.network.counting import count_work
from poolbench.network.description import list_pools, remarks
from poolbench.network.python_state import is_library_component
from poolbench.network.sites import OperatorRefusal
from poolbench.operators.rank_pool import RankPool
from poolbench.results.report import PoolRecord
from poolbench.training.cohort import WorkerContext

_MANY_WEIGHTS, _MANY_MULTIPLY_ADDS = 3e6, 5e7
"""Past either, a network all but always trains alone on a CPU."""

_examined: dict[str, Eligibility] = {}


class NetworkInfo(BaseModel):
    """What a study needs to know of a network."""

    model_config = ConfigDict(frozen=True)

    problem: str | None = None
    """Why the recipe is unusable."""
    about_operator: bool = False
    """The problem lies with the operator, and not with the architecture."""
    fault: str | None = None
    """How the operator's own code failed."""
    swaps: list[SwappedSite] = []
    shapes: list[str] = []
    """Equal for networks that can be stacked together."""
    pools: list[PoolRecord] = []
    remarks: list[str] = []
    layers: list[str] = []
    """The names of the architecture's layers that have a weight."""
    values: int = 0
    """In the outputs of all layers, for one image."""
    weights: int = 0
    multiply_adds: int = 0
    """In one image's forward pass."""
    ruled_out: dict[str, str] = {}
    """The fast paths that its code rules out, each with the reason."""
    has_shared_state: bool = False
    """Its code keeps state in globals or classes, where other trials would see it."""
    function: str | None = None
    """Equal for operators that are known to compute the same function."""
    is_pretrained: bool = False
    is_frozen: bool = False
    """In part."""
    front: FrontInfo | None = None
    """The frozen part before the first swapped site, if it can be computed apart."""

    @property
    def windows(self) -> set[int]:
        """The numbers of values in a full window, at the swapped sites."""
        return {swap.geometry.side(swap.before[1]) * swap.geometry.side(swap.before[2]) for swap in self.swaps}

    @property
    def retires_worker(self) -> bool:
        """The inspection has left its mark on the shared state, so its process must train nothing."""
        return self.has_shared_state


def inspect_network(spec: NetworkSpec, context: WorkerContext, for_gpu: bool = False) -> NetworkInfo:
    torch.set_num_threads(1)
    try:
        network = assemble(spec, seed=0)
    except InputError as error:
        return NetworkInfo(problem=str(error), about_operator=isinstance(error, OperatorRefusal))
    except OperatorError as error:
        return NetworkInfo(fault=str(error))
    named = dict(network.model.named_parameters())
    if not any(weight.requires_grad for weight in named.values()):
        return NetworkInfo(problem="it has no weights to train")
    layer_weights = set(map(id, network.parameters()[0]))
    work, weights = count_work(network.model, torch.rand(2, *spec.shape)), sum(map(torch.numel, named.values()))
    is_large = not for_gpu and (weights > _MANY_WEIGHTS or work.multiply_adds > _MANY_MULTIPLY_ADDS)
    eligibility = _eligibility(network, spec, for_gpu, is_large)
    return NetworkInfo(
        swaps=network.swaps,
        shapes=network.shapes(),
        pools=list_pools(network, spec),
        remarks=remarks(network),
        layers=[
            name.removesuffix(".weight")
            for name, weight in network.layers.named_parameters()
            if name.endswith(".weight") and id(weight) in layer_weights
        ],
        values=work.values,
        weights=weights,
        multiply_adds=work.multiply_adds,
        ruled_out=eligibility.ruled_out,
        has_shared_state=eligibility.has_shared_state,
        is_pretrained=bool(network.prototype and network.prototype.pretrained),
        is_frozen=bool(network.frozen()),
        front=eligibility.front,
        function=_function(network),
    )


def _eligibility(network: Network, spec: NetworkSpec, for_gpu: bool, is_large: bool) -> Eligibility:
    """The standard operators are one module with different numbers, so in a library's network one stands for all."""
    is_ours = is_library_component(spec.architecture) and is_library_component(spec.operator)
    if not (is_ours and _function(network)) or network.frozen():
        return examine(spec, for_gpu, is_large)
    if (key := repr((spec.architecture, spec.shape, spec.classes, network.swaps, for_gpu))) not in _examined:
        _examined[key] = examine(spec, for_gpu, is_large)
    return _examined[key]


def _function(network: Network) -> str | None:
    mixes = []
    for swap in network.swaps:
        module = network.module_at(swap.site)
        if type(module) is not RankPool:
            return None
        mixes.append([swap.site, *map(str, module.mix_values(*swap.before[1:]))])
    return digest(mixes)
