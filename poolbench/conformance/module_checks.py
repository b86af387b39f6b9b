"""Checks of how an operator behaves as a module."""

import io
import warnings

import torch
from torch import Tensor

from poolbench.conformance.findings import CheckFailure, Limitation
from poolbench.conformance.operator_under_test import Case, OperatorUnderTest, close, shown, spread_values
from poolbench.errors import describe
from poolbench.network.random_streams import borrowed

_SIGNS_OF_READING = ("item()", "out of meta", "convert meta", "nonzero", "data-dependent", "data dependent", "Meta")


def _leaves(y: Tensor) -> list[Tensor]:
    """Every tensor that `y` is differentiable in."""
    seen, waiting = set(), [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def weights_train(subject: OperatorUnderTest) -> None:
    geometry, x = subject.first().geometry, spread_values(*subject.shape)
    case = Case(subject.build(geometry, nudged=False).train(), geometry)
    weights = {name: weight for name, weight in case.module.named_parameters() if weight.requires_grad}
    if strays := [leaf for leaf in _leaves(case(x)) if not any(leaf is weight for weight in weights.values())]:
        raise CheckFailure(
            f"A weight of shape {tuple(strays[0].shape)} takes part {case}, but no optimiser would receive it",
            "Create it once, in `weights` or in the module's `__init__`, not in `forward`",
            explains=("steady-in-evaluation", "dtypes", "devices", "state-dict", "gradient", "compiles"),
        )
    if not weights:
        return
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    optimizer = torch.optim.Adam(weights.values(), lr=0.01)
    for step in range(4):  # a weight behind one that starts at zero moves only from the second step
        optimizer.zero_grad()
        if (y := case(x, step)).requires_grad:
            (y - spread_values(*y.shape, seed=1)).square().mean().backward()
        optimizer.step()
    if idle := [name for name, weight in weights.items() if torch.equal(weight, start[name])]:
        raise CheckFailure(
            f"After 4 steps of Adam {case} the weight {idle[0]} is still {shown(start[idle[0]])}",
            "Use it in the output without detach or `.data`, and start it where its gradient is not zero",
        )


def steady_in_evaluation(subject: OperatorUnderTest) -> None:
    for case in (case for case in subject.cases() if not case.module.training):
        first, *others = (case(spread_values(*subject.shape), seed) for seed in range(4))
        if other := [y for y in others if not close(y, first)]:
            raise CheckFailure(
                f"One 8×8 input {case} gives {shown(first)}, and then {shown(other[0])}",
                "Draw random numbers only in `sample`, or only if `self.training`",
            )


def input_intact(subject: OperatorUnderTest) -> None:
    for case in subject.cases():
        for layout in (torch.contiguous_format, torch.channels_last):
            x = spread_values(*subject.shape).contiguous(memory_format=layout)
            with torch.no_grad():
                case.module(x)
            if not torch.equal(x, spread_values(*subject.shape)):
                raise CheckFailure(
                    f"The input {shown(spread_values(*subject.shape))} {case} is left as {shown(x)}",
                    "Use no in-place operation (`+=`, `clamp_`, `x[…] =`) on the input or the window",
                )


def any_layout(subject: OperatorUnderTest) -> None:
    for case in subject.cases():
        x = spread_values(*subject.shape)
        expected = case(x)
        try:
            y = case(x.contiguous(memory_format=torch.channels_last))
        except RuntimeError as error:
            raise CheckFailure(
                f"In channels_last {case} it raises {describe(error)}", "Use `reshape`, not `view`"
            ) from error
        # Random numbers are laid down in memory order, so a random operator is only held to running.
        if close(expected, case(x, seed=1)) and not close(y, expected):
            raise CheckFailure(
                f"One 8×8 input {case} gives {shown(expected)}, but in channels_last {shown(y)}",
                "Do not rely on strides: use `unfold` or `reshape`, not `as_strided`",
            )


def dtypes(subject: OperatorUnderTest) -> None:
    for dtype in (torch.float64, torch.bfloat16):
        case = subject.first()
        case.module.to(dtype)
        try:
            result = case(spread_values(*subject.shape).to(dtype)).dtype
        except (RuntimeError, TypeError) as error:
            if dtype == torch.bfloat16:
                raise Limitation(
                    "It cannot compute in bfloat16", "Under mixed precision it is given float32"
                ) from error
            raise
        if result != dtype:
            raise CheckFailure(f"A {dtype} input {case} gives {result}", "Make new tensors with the input's dtype")


def _off_cpu(subject: OperatorUnderTest) -> Exception | None:
    """What goes wrong on the meta device, which holds no values and does not mix with the CPU."""
    for training in (False, True):
        try:
            y = subject.first(training).module.to("meta")(torch.empty(subject.shape, device="meta", requires_grad=True))
            if not y.is_meta:
                raise RuntimeError(f"the output is on the device {y.device}")
            if y.requires_grad:
                y.sum().backward()
        except Exception as error:
            return error
    return None


def _reads_values(error: Exception) -> bool:
    return any(sign in str(error) for sign in _SIGNS_OF_READING)


def devices(subject: OperatorUnderTest) -> None:
    advice = "Make new tensors with `device=x.device`, and register constant ones as buffers"
    if (error := _off_cpu(subject)) and not _reads_values(error):
        raise CheckFailure(f"On an 8×8 input that is not on the CPU it raises {describe(error)}", advice)
    if torch.cuda.is_available():
        case, x = subject.first(), spread_values(*subject.shape)
        expected = case(x)
        if not torch.allclose(y := case.module.cuda()(x.cuda()).cpu(), expected, atol=2e-3):
            raise CheckFailure(
                f"One 8×8 input {case} gives {shown(expected)} on the CPU and {shown(y)} on CUDA", advice
            )


def no_host_sync(subject: OperatorUnderTest) -> None:
    if (error := _off_cpu(subject)) and _reads_values(error):
        raise Limitation(
            "It reads a tensor's values in Python, so on a GPU every step would wait",
            "Replace `.item()`, `if tensor` and boolean indexing by `torch.where`",
        )


def state_dict(subject: OperatorUnderTest) -> None:
    case, x, file = subject.first(training=True), spread_values(*subject.shape), io.BytesIO()
    case(x)
    torch.save(case.module.eval().state_dict(), file)
    fresh = Case(subject.build(case.geometry, seed=1, nudged=False).eval(), case.geometry)
    fresh.module.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    if not close(case(x), fresh(x)):
        raise CheckFailure(
            f"One 8×8 input {case} gives {shown(case(x))}, but after a save and a load {shown(fresh(x))}",
            "Keep all state in parameters or buffers",
        )


def compiles(subject: OperatorUnderTest) -> None:
    for training in (False, True):
        torch.compiler.reset()
        fast = torch.compile(subject.first(training).module, fullgraph=True, dynamic=False, backend="aot_eager")
        try:
            with borrowed(0), warnings.catch_warnings(action="ignore"):
                fast(spread_values(*subject.shape).requires_grad_())
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise Limitation(
                f"torch.compile cannot make one graph of it ({cause})", "It still runs, in pieces"
            ) from error


CHECKS = [
    weights_train,
    steady_in_evaluation,
    input_intact,
    any_layout,
    dtypes,
    devices,
    state_dict,
    no_host_sync,
    compiles,
]
