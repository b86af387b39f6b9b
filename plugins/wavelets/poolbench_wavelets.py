"""Pooling by the discrete wavelet transform (Williams and Li 2018; Ferrà, Aguilar and Radeva 2019)."""

from collections.abc import Sequence
from typing import Annotated

import pywt
import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from poolbench.plugin import Geometry, InputError, Operator, hookimpl

POOLBENCH_API = 1


def _known(basis: str) -> str:
    if basis.lower() not in pywt.wavelist(kind="discrete"):
        raise ValueError("name one of PyWavelets' discrete wavelets, such as haar, db2 or coif1")
    return basis.lower()


Basis = Annotated[str, AfterValidator(_known)]


class Wavelet(Operator):
    """A two-level transform, inverted without its finest details: the first level's LL band."""

    name = "wavelet"
    citation = "Williams and Li 2018"
    own_shape = True

    basis: Basis = "haar"
    """A discrete wavelet of PyWavelets. With Haar's the output is twice `avg`."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return LowBands([self.basis], geometry)


class MultiWavelet(Operator):
    """The LL bands of several wavelets, concatenated along the channels."""

    name = "multi-wavelet"
    citation = "Ferrà, Aguilar and Radeva 2019"
    own_shape = True

    bases: tuple[Basis, ...] = Field(default=("haar", "db2"), min_length=2)
    """Discrete wavelets of PyWavelets. A list of lists sweeps."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return LowBands(self.bases, geometry)


class LowBands(nn.Module):
    """Each side shrinks to ⌈side / 2⌉."""

    def __init__(self, bases: Sequence[str], geometry: Geometry) -> None:
        super().__init__()
        if geometry.stride != 2 or geometry.output_size:
            raise InputError("a wavelet transform halves the map: use a stride of 2")
        self.bands = nn.ModuleList(LowBand(basis) for basis in bases)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([band(x) for band in self.bands], 1)


class LowBand(nn.Module):
    def __init__(self, basis: str) -> None:
        super().__init__()
        self.taps = nn.Buffer(torch.tensor(pywt.Wavelet(basis).dec_lo, dtype=torch.float64), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        down, across = (self._matrix(extent).to(x.dtype) for extent in x.shape[2:])
        return down @ x @ across.T

    def _matrix(self, extent: int) -> Tensor:
        """The periodised low-pass filter along one axis. An odd axis first repeats its last value."""
        period, count = extent + extent % 2, len(self.taps)
        outputs, taps, inputs = (torch.arange(n, device=self.taps.device) for n in (period // 2, count, extent))
        sources = ((2 * outputs[:, None] + count // 2 - taps) % period).clamp(max=extent - 1)
        return ((sources[..., None] == inputs) * self.taps[:, None]).sum(1)


@hookimpl
def poolbench_operators() -> list[type[Operator]]:
    return [Wavelet, MultiWavelet]
