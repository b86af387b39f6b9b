"""Builds a network once before any training, to learn its shapes, its size and whether it can be stacked."""

import math

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from poolbench.errors import InputError, describe
from poolbench.fast.buffered_model import Team, log_probabilities
from poolbench.files import digest
from poolbench.network.assembly import Network, NetworkSpec, OperatorError, OperatorRefusal, SwappedSite, assemble
from poolbench.operators.rank_pool import RankPool
from poolbench.recipe.sections import Training
from poolbench.training.cohort import WorkerContext
from poolbench.training.trial_state import TrialState


class NetworkInfo(BaseModel):
    """What the plan needs to know of a network."""

    problem: str | None = None
    """Why the recipe is unusable."""
    about_operator: bool = False
    fault: str | None = None
    """How the operator's own code failed."""
    swaps: list[SwappedSite] = []
    layers: list[str] = []
    """Those that have a weight."""
    values: int = 0
    """Computed for one image."""
    weights: int = 0
    multiply_adds: int = 0
    unstackable: str | None = None
    """Why its trials train one at a time."""
    uncapturable: str | None = None
    """Why its step cannot be a CUDA graph, as far as a CPU shows."""
    function: str | None = None
    """Equal for operators that are known to compute the same."""
    pooled: int = 0
    """Values of one image that go through an operator that has no kernel."""

    @property
    def shapes(self) -> tuple[object, ...]:
        """Equal for networks that can be stacked together."""
        return tuple(swap.after for swap in self.swaps)


def probe(spec: NetworkSpec, context: WorkerContext, for_gpu: bool = False) -> NetworkInfo:
    torch.set_num_threads(1)
    try:
        network = assemble(spec, seed=0)
    except InputError as error:
        return NetworkInfo(problem=str(error), about_operator=isinstance(error, OperatorRefusal))
    except OperatorError as error:
        return NetworkInfo(fault=str(error))
    if not any(network.parameters()):
        return NetworkInfo(problem="it has no weights to train")
    named = network.model.named_parameters()
    outline = NetworkInfo(
        swaps=network.swaps,
        layers=[
            name.removesuffix(".weight") for name, _ in named if name.endswith(".weight") and "operator" not in name
        ],
        weights=sum(weight.numel() for weight in network.model.parameters()),
        function=_function(network),
        pooled=sum(math.prod(swap.before) for swap in network.without_kernels()),
    )
    images = torch.rand(3, *spec.shape)
    expected = _count(network.model, images, outline)
    try:
        _check_stacking(network, spec, images, expected)
    except Exception as error:  # whatever tracing makes of a plugin's code, it can still train alone
        outline.unstackable = describe(error).partition("\n")[0]
    if for_gpu:
        team = Team([TrialState(assemble(spec, seed=0), Training())], stackable=not outline.unstackable)
        team.start_epoch(0)
        outline.uncapturable = team.obstacle(images, torch.full((len(images), spec.classes), 1.0))
    return outline


def _function(network: Network) -> str | None:
    rows = []
    for swap in network.swaps:
        if not isinstance(module := network.operator_at(swap.site), RankPool):
            return None
        rows.append(module.rows(*swap.before[1:]))
    return digest(rows)


@torch.no_grad()
def _count(model: nn.Module, images: Tensor, outline: NetworkInfo) -> Tensor:
    def add(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and not isinstance(module, nn.Sequential | nn.Dropout):
            outline.values += output.numel() // len(images)
            if isinstance(module, nn.Conv2d | nn.Linear):
                outline.multiply_adds += output.numel() // len(images) * module.weight[0].numel()

    hooks = [module.register_forward_hook(add) for module in model.modules() if not any(module.children())]
    logits: Tensor = model(images)
    for hook in hooks:
        hook.remove()
    return logits


def _check_stacking(network: Network, spec: NetworkSpec, images: Tensor, logits: Tensor) -> None:
    """Stack the network with a twin. Both must give what it gives alone, and draw the same random numbers."""
    team = Team([TrialState(each, Training()) for each in (network, assemble(spec, seed=0))], stackable=True)
    for member in team.members:
        member.network.reseed()
    if not torch.allclose(team.predict([images]), log_probabilities(logits), atol=1e-4, equal_nan=True):
        raise ValueError("stacked, it computes something else")
    team.set_training(True)
    scores = team.scores(images)
    scores.sum().backward()
    if not torch.allclose(scores[0], scores[1], atol=1e-2, equal_nan=True):
        raise ValueError("its random layers would differ between members")
