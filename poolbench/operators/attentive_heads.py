"""Heads that learn where to look. Each takes a map's positions, or a transformer's patches, as N×L×C tokens."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call

from poolbench.operators.heads import Head
from poolbench.plugin import Geometry, InputError, at_least_float32


class AttentiveHead(Head):
    mixes_channels = True

    def learned(self, module: nn.Module) -> dict[str, Tensor]:
        return {}  # single weights of a projection say nothing to a reader


class TokenPool(nn.Module):
    """Gives a map to `pool`, which takes N×L×C tokens to N×F, in at least float32: attention logits overflow half."""

    def __init__(self, pool: nn.Module) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:
        tokens = at_least_float32(x).flatten(2).transpose(1, 2)
        if tokens.dtype == x.dtype:
            pooled: Tensor = self.pool(tokens)
        else:
            weights = {name: at_least_float32(weight) for name, weight in self.pool.named_parameters()}
            pooled = functional_call(self.pool, weights, (tokens,)).to(x.dtype)
        return pooled[..., None, None]


def _shares(name: str, given: int | None, usual: int, channels: int) -> int:
    """Into how many equal parts the channels are divided."""
    if given and channels % given:
        raise InputError(f"{name} = {given} does not divide the {channels} channels")
    return given or math.gcd(channels, usual)


def _split(tokens: Tensor, parts: int) -> Tensor:
    """N×L×C to N×parts×L×(C / parts)."""
    return tokens.reshape(*tokens.shape[:2], parts, -1).transpose(1, 2)


class GatedAttention(AttentiveHead):
    """Σ softmax(wᵀ(tanh(V·x) ⊙ sigmoid(U·x)))·x over the positions."""

    name = "gated-attention"
    citation = "Ilse, Tomczak and Welling 2018"

    hidden: int = Field(default=128, ge=1, le=65_536)
    """The rows of V and U."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return TokenPool(GatedAttentionPool(channels, self.hidden))


class GatedAttentionPool(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.content, self.gate = nn.Linear(channels, hidden, bias=False), nn.Linear(channels, hidden, bias=False)
        self.score = nn.Linear(hidden, 1, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.score(self.content(tokens).tanh() * self.gate(tokens).sigmoid())
        return (logits.softmax(1).transpose(1, 2) @ tokens).squeeze(1)


class Attention(AttentiveHead):
    """Multi-head attention from a learned query, then a residual MLP."""

    name = "attention"
    citation = "Lee et al. 2019; Zhai et al. 2022"

    heads: int | None = Field(default=None, ge=1)
    """By default 8, or the largest of 4, 2 and 1 that divides the channels."""
    mlp_ratio: float = Field(default=4.0, gt=0, le=64)
    """The MLP's width, as a multiple of the channels."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        heads = _shares("heads", self.heads, 8, channels)
        return TokenPool(LatentAttentionPool(channels, heads, max(int(channels * self.mlp_ratio), 1)))


class LatentAttentionPool(nn.Module):
    def __init__(self, channels: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.latent = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, channels)) * channels**-0.5)
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels, bias=False)  # a bias would move all logits alike
        self.value, self.output = nn.Linear(channels, channels), nn.Linear(channels, channels)
        self.mlp = nn.Sequential(nn.Linear(channels, hidden), nn.GELU(), nn.Linear(hidden, channels))

    def forward(self, tokens: Tensor) -> Tensor:
        # With one query, projecting it back through the keys' weights, and projecting the values after they are
        # averaged, gives the same result as projecting every token, for a small part of the work.
        query = self.query(self.latent).view(self.heads, 1, -1)
        probes = (query @ self.key.weight.unflatten(0, (self.heads, -1))).squeeze(1) / query.shape[2] ** 0.5
        pooled: Tensor = self.output(_probe(tokens, probes, self.value))
        change: Tensor = self.mlp(pooled)
        return pooled + change


def _probe(tokens: Tensor, queries: Tensor, value: nn.Linear) -> Tensor:
    """Each of M×C queries averages the tokens by its attention, and gets its own 1/M of the projection's outputs."""
    averages = (tokens @ queries.T).softmax(1).transpose(1, 2) @ tokens
    shares = torch.einsum("nmc,mdc->nmd", averages, value.weight.unflatten(0, (len(queries), -1))).flatten(1)
    return shares if value.bias is None else shares + value.bias


class SimPool(AttentiveHead):
    """The projected mean attends to layer-normed, projected keys; the values are not projected."""

    name = "simpool"
    citation = "Psomas et al. 2023"

    heads: int = Field(default=1, ge=1)
    """Attention heads."""
    gamma: float | None = Field(default=None, gt=0)
    """Average the values to this power, after subtracting each image's and channel's minimum."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return TokenPool(SimPoolAttention(channels, _shares("heads", self.heads, 1, channels), self.gamma))


class SimPoolAttention(nn.Module):
    def __init__(self, channels: int, heads: int, gamma: float | None) -> None:
        super().__init__()
        self.heads, self.gamma = heads, gamma
        self.norm = nn.LayerNorm(channels)
        self.query, self.key = nn.Linear(channels, channels, bias=False), nn.Linear(channels, channels, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm(tokens)
        query = self.query(tokens.mean(1)).unflatten(1, (self.heads, -1))
        probes = torch.einsum("nhd,hdc->nhc", query, self.key.weight.unflatten(0, (self.heads, -1)))
        attention: Tensor = (probes @ normed.transpose(1, 2) / query.shape[2] ** 0.5).softmax(2).unsqueeze(2)
        values = _split(normed, self.heads)
        if self.gamma is None:
            return (attention @ values).flatten(1)
        powers = (values - values.amin(2, keepdim=True) + 1e-6).pow(self.gamma)
        return (attention @ powers).clamp(min=torch.finfo(powers.dtype).tiny).pow(1 / self.gamma).flatten(1)


class EfficientProbing(AttentiveHead):
    """M learned queries attend to the raw tokens; each pools its own 1/M of the projected values."""

    name = "efficient-probing"
    citation = "Psomas et al. 2025"

    queries: int | None = Field(default=None, ge=1)
    """M; by default 32, or the largest smaller power of two that divides the channels."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return TokenPool(ProbingPool(channels, _shares("queries", self.queries, 32, channels)))


class ProbingPool(nn.Module):
    def __init__(self, channels: int, queries: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(0.02 * torch.randn(queries, channels))
        self.value = nn.Linear(channels, channels, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return _probe(tokens, self.queries / tokens.shape[2] ** 0.5, self.value)
