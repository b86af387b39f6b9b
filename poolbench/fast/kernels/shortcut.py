"""Lets an ordinary pooling module run as a kernel, for as long as that is shown to give what the module gives."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from poolbench.fast.effects import Untraceable, keeps_state
from poolbench.fast.kernels.custom_ops import describe_pool, rank_pool
from poolbench.fast.kernels.launching import KernelError
from poolbench.fast.kernels.planning import (
    is_users_code,
    is_window_reduction,
    kernel_weights,
    plan_kernel,
    refusing_effects,
    unsuited_map,
)
from poolbench.fast.kernels.pooling import KernelPlan, pool
from poolbench.fast.kernels.rank_pools import RankPools
from poolbench.network.python_state import Snapshot
from poolbench.operators.rank_pool import RankPool
from poolbench.operators.torch_pooling import is_exporting
from poolbench.plugin import WindowPool

_MOST_CALLS_UNCHECKED = 1024
_TIMES_TORCHS_ERROR = 4
_OUTLIERS = 1e-4
"""The share of finite values that may differ, since rounding can tip a comparison within a window."""


def add_kernels(model: nn.Module, checks_itself: bool = True) -> nn.Module:
    """Give a shortcut to each window reduction in `model`. In a study the audit checks them instead."""
    for module in model.modules():
        if is_window_reduction(module):
            module.shortcut = KernelShortcut(checks_itself, describe_pool(module) if type(module) is RankPool else None)
    return model


class KernelShortcut:
    def __init__(self, checks_itself: bool, description: str | None = None) -> None:
        """With a `RankPool`'s description, its kernels also serve under `torch.compile`."""
        self._description = description
        self.refusal: str | None = "it has not pooled yet"
        """None while a kernel serves, or else why none does."""
        self._checks_itself, self._is_given_up = checks_itself, False
        self._plans: dict[tuple[object, ...], KernelPlan | str] = {}
        self._calls = Counter[tuple[object, ...]]()
        self._traced_state: Snapshot | None = None
        self._rank_pools: RankPools | None = None

    def __reduce__(self) -> tuple[type, tuple[bool, str | None]]:
        """A copy of the module builds its kernels again."""
        return KernelShortcut, (self._checks_itself, self._description)

    def __call__(self, module: WindowPool, x: Tensor) -> Tensor:
        return self.run(module, x)

    def run(self, module: WindowPool, x: Tensor) -> Tensor:
        if self._description and torch.compiler.is_compiling() and not is_exporting() and x.dim() == 4:
            pooled_by_operator: Tensor = rank_pool(x, self._description)
            return pooled_by_operator.contiguous() if x.is_contiguous() else pooled_by_operator
        if torch.compiler.is_compiling() or self._is_given_up:
            return module.pool(x)
        if reason := unsuited_map(x):
            self.refusal = self.refusal and reason
            return module.pool(x)
        if self._traced_state and (changed := self._state(module).changed_since(self._traced_state)):
            self._give_up(keeps_state(changed))
            return module.pool(x)
        key, pooled = self._key(module, x), None
        if key not in self._plans:
            pooled = self._plan(module, x, key)
        plan = self._plans[key]
        if isinstance(plan, KernelPlan) and self._is_check_due(module, x, key):
            self._give_up(self._disagreement(module, x, plan))
        if isinstance(plan, str) or self._is_given_up:
            return module.pool(x) if pooled is None else pooled
        y = self._pool(module, x, plan)
        if y.requires_grad:
            y = _TwiceDifferentiable.apply(module, y, x, *module.parameters())
        return y.contiguous() if x.is_contiguous() else y

    def audit(self, module: WindowPool, x: Tensor) -> str | None:
        """How the kernel differs from torch on this input, if there is a kernel and it does."""
        if (key := self._key(module, x)) not in self._plans:
            self._plan(module, x, key)
        plan = self._plans[key]
        return self._disagreement(module, x, plan) if isinstance(plan, KernelPlan) else None

    def _key(self, module: WindowPool, x: Tensor) -> tuple[object, ...]:
        """All that a reduction could tell two calls apart by."""
        trains = [weight.requires_grad for weight in module.parameters()]
        call = (len(x), x.requires_grad, torch.is_grad_enabled()) if is_users_code(module) else ()
        return x.shape[1:], x.dtype, x.device, module.geometry, module.training, *trains, *call

    def _plan(self, module: WindowPool, x: Tensor, key: tuple[object, ...]) -> Tensor | None:
        """Users' code first makes the real call, so that code with effects is never called more often than written."""
        pooled = None
        try:
            if is_users_code(module):
                with refusing_effects(module, x.device):
                    pooled = module.pool(x)
            plan = plan_kernel(self._traced(module), x, None)
        except Untraceable as refusal:
            plan = str(refusal)
        self._plans[key] = plan
        self.refusal = self.refusal and (plan if isinstance(plan, str) else None)
        if self._checks_itself and isinstance(plan, KernelPlan) and is_users_code(module):
            self._traced_state = self._state(module)
        return pooled

    def _traced(self, module: WindowPool) -> WindowPool:
        if type(module) is not RankPool:
            return module
        self._rank_pools = self._rank_pools or RankPools([module])
        return self._rank_pools

    def _pool(self, module: WindowPool, x: Tensor, plan: KernelPlan) -> Tensor:
        return pool(x, plan, [kernel_weights(self._traced(module), x)])

    def _state(self, module: WindowPool) -> Snapshot:
        """A kernel reads the weights at every call, so those may be replaced."""
        snapshot = Snapshot(module=module)
        snapshot.registered.clear()
        return snapshot

    def _is_check_due(self, module: WindowPool, x: Tensor, key: tuple[object, ...]) -> bool:
        """The first call is checked. Users' code is checked again at calls 32, 1,024, 2,048, and so on."""
        if not self._checks_itself or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        self._calls[key] += 1
        calls = self._calls[key]
        return calls == 1 or (is_users_code(module) and (calls == 32 or calls % _MOST_CALLS_UNCHECKED == 0))

    def _disagreement(self, module: WindowPool, x: Tensor, plan: KernelPlan) -> str | None:
        """Compare the kernel's values and gradients with torch's, on the real input."""
        # These hooks hide the check's own graphs from any that the caller has set, as checkpointing does.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            try:
                found = _value_and_gradient(lambda source: self._pool(module, source, plan), x)
            except KernelError as error:
                return f"its kernel could not run here ({error})"
            expected = _value_and_gradient(module.pool, x)
            for number, name in enumerate(("values", "gradients")[: len(found)]):
                if _agree(found[number], expected[number]):
                    continue
                # Where a formula cancels, torch's own result is mostly rounding too.
                exact = _value_and_gradient(copy.deepcopy(module).double().pool, x.double())[number]
                if not (found[number] - exact).norm() <= _TIMES_TORCHS_ERROR * (expected[number] - exact).norm():
                    return f"its kernel's {name} differed from torch's"
        return None

    def _give_up(self, reason: str | None) -> None:
        """Does nothing without a reason."""
        if reason:
            self.refusal, self._is_given_up = reason, True


def _value_and_gradient(pool: Callable[[Tensor], Tensor], x: Tensor) -> list[Tensor]:
    """The gradient is left out if the real call needs none."""
    source = x.detach().requires_grad_(x.requires_grad and torch.is_grad_enabled())
    y = pool(source)
    gradient = torch.autograd.grad(y.sum(), source) if y.requires_grad and source.requires_grad else ()
    return [y.detach(), *gradient]


def _agree(found: Tensor, expected: Tensor) -> bool:
    finite, tolerance = expected.isfinite(), torch.finfo(expected.dtype).eps ** 0.5
    if found.shape != expected.shape or not torch.equal(found.isfinite(), finite):
        return False
    found, expected = found[finite].double(), expected[finite].double()
    typical = expected.abs().median() if len(expected) else 0
    outliers = (found - expected).abs() > tolerance * (expected.abs() + typical + tolerance * expected.abs().mean())
    return int(outliers.sum()) <= _OUTLIERS * len(expected)


class _TwiceDifferentiable(torch.autograd.Function):
    """Hands `y` on. A backward pass that is itself to be differentiated goes through torch's own operations."""

    @staticmethod
    def forward(context: Any, module: WindowPool, y: Tensor, x: Tensor, *weights: Tensor) -> Tensor:
        context.mark_dirty(y)
        context.save_for_backward(x, *weights)
        context.module = module
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, dy, *[None] * len(context.needs_input_grad[2:])
        inputs = context.saved_tensors
        leaves, y = [each for each in inputs if each.requires_grad], context.module.pool(inputs[0])
        found = iter(torch.autograd.grad(y, leaves, dy, create_graph=True, allow_unused=True))
        return None, None, *(next(found) if each.requires_grad else None for each in inputs)
