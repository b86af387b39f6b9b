"""What a study says of a network's pools, and of anything else in an unchanged model that its user should know."""

import torch

from poolbench.network.assembly import Network, NetworkSpec
from poolbench.network.finding import FoundPool, find_pools, only_sites
from poolbench.network.recording import record
from poolbench.plugin import Geometry
from poolbench.results.report import PoolRecord


def list_pools(network: Network, spec: NetworkSpec) -> list[PoolRecord]:
    """With the network's own pooling and windows."""
    return [
        PoolRecord(
            name=pool.name,
            kind=pool.kind,
            windows=_windows(pool.geometry),
            where=pool.where,
            downsamples=pool.downsamples,
            obstacle=pool.obstacle,
        )
        for pool in _pools(network, spec)
    ]


def remarks(network: Network) -> list[str]:
    if not (prototype := network.prototype):
        return []
    notes = []
    hidden = [path for path in network.restarted if path not in prototype.classifiers]
    if lost := [path for path in hidden if f"{path}.weight" in prototype.pretrained]:
        notes.append(f"the pretrained weights of {', '.join(lost)} are of another width, and are not used")
    if prototype.returns_probabilities:
        notes.append("the model seems to return probabilities, which train poorly as logits: leave out its last step")
    return notes


def _pools(network: Network, spec: NetworkSpec) -> list[FoundPool]:
    if network.prototype:
        return network.prototype.pools
    return only_sites(find_pools(network.model, record(network.model, torch.rand(2, *spec.shape))))


def _windows(geometry: Geometry | None) -> str:
    if not geometry:
        return ""
    if side := geometry.output_size:
        return "global" if side == 1 else f"to {side}×{side}"
    padding = f", padding {geometry.padding}" if geometry.padding else ""
    return f"{geometry.size}×{geometry.size}, stride {geometry.stride}{padding}"
