"""The same kernels through LLVM, and through Triton's interpreter and compiler, which need no GPU."""

import math

import pytest
import torch

from poolbench import create_operator
from poolbench.fast.kernels import launching
from poolbench.fast.kernels.functions import FUNCTIONS
from poolbench.fast.kernels.launching import launch

FLOATS = [torch.float32, torch.float64]
POOLS = [
    ("t-max-avg", {"size": 2}),
    ("avg-topk", {"size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("gem", {"size": 2}),
    ("lp", {"size": 2}),
    ("softpool", {"output_size": 1}),
]


@pytest.fixture(params=["llvm-32", "llvm-64", "triton-interpreter", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    launching._built.cache_clear()
    if request.param.startswith("llvm"):
        request.getfixturevalue("registers")(int(request.param[-2:]))
    if request.param == "triton-interpreter":
        gpu = pytest.importorskip("poolbench.fast.kernels.gpu", exc_type=ImportError)
        from triton.runtime.interpreter import InterpretedFunction

        monkeypatch.setattr(gpu.triton, "jit", InterpretedFunction)
        monkeypatch.setattr(launching, "_backend", lambda x: "gpu")
    yield "cuda" if request.param == "cuda" else "cpu"
    launching._built.cache_clear()


def applied(row, column, x, y, name):
    y[row, column] = FUNCTIONS[name](x[row, column]) if name in FUNCTIONS else x[row, column].apply(name)


def shifted(row, column, x, y):
    y[row + 1, column * 2] = x[row - 1, column + 1] + 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [*FUNCTIONS, "sqrt"])
def test_functions_are_within_rounding_everywhere(device, name, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.logspace(math.log10(limits.tiny), math.log10(limits.max) - 0.01, 1000, dtype=torch.float64)
    odd = torch.tensor([0, math.inf, math.nan, 1, 88.7, 709.7])
    x = torch.cat([sizes, odd, torch.linspace(0, 20, 1000)]).to(dtype)
    x = torch.cat([x, -x]).view(1, 1, 1, -1).to(device)
    launch(applied, (1, 1), (x, y := torch.empty_like(x)), name)
    expected, near_zero = getattr(x.double(), name)().to(dtype), 3 * limits.eps if name == "tanh" else limits.tiny
    torch.testing.assert_close(y, expected, rtol=(8 if x.is_cuda else 4) * limits.eps, atol=near_zero, equal_nan=True)


def test_no_access_leaves_its_tensor(device):
    around = torch.full((3, 6, 7, 30), 5.0, device=device)
    x, y = torch.randn(2, 3, 3, 21, device=device), around[1:, 1:4, 1:5, 4:25]
    launch(shifted, (4, 4), (x, y))
    expected = torch.full_like(around, 5.0)
    expected[1:, 2, 1:5:2, 4:25], expected[1:, 3, 1:5:2, 4:25] = 1, x[:, 0, 1:] + 1
    assert torch.equal(around, expected)


def test_tensors_that_do_not_fit_together_are_refused():
    for other in (torch.empty(1, 3, 3, 4), torch.empty(2, 3, 3, 5), torch.empty(2, 3, 3, 8)[..., ::2]):
        with pytest.raises((ValueError, launching.KernelError), match="a kernel's tensors must"):
            launch(shifted, (1, 1), (torch.empty(2, 3, 3, 4), other))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("kernels_everywhere")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "geometry"), POOLS)
def test_pooling_is_what_torch_computes(device, name, geometry, dtype):
    source, pool = torch.Generator().manual_seed(0), create_operator(name, channels=19, **geometry).to(device, dtype)
    x = (torch.randint(-4, 5, (3, 19, 7, 6), generator=source) / 4).to(device, dtype).requires_grad_()
    fast, plain, leaves = pool(x), pool.pool(x), [x, *pool.parameters()]
    grad = torch.randn(plain.shape, generator=source).to(plain)
    assert pool.shortcut.refusal is None
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (fast, plain)))


def test_bfloat16_rounds_as_torch_does():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, math.inf, math.nan, 3.4e38])
    x = torch.cat([torch.randn(1000, generator=torch.Generator().manual_seed(0)), ties]).view(1, 1, 1, -1)
    launch(applied, (1, 1), (x, y := torch.empty_like(x, dtype=torch.bfloat16)), "abs")
    launch(applied, (1, 1), (y, back := torch.empty_like(x)), "abs")
    torch.testing.assert_close(back, x.abs().bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def test_several_threads_give_the_same():
    pool, x = create_operator("avg-topk"), torch.randn(5, 64, 64, 64, requires_grad=True)
    alone = pool(x), *torch.autograd.grad(pool(x).sum(), x)
    torch.set_num_threads(2)
    try:
        torch.testing.assert_close((pool(x), *torch.autograd.grad(pool(x).sum(), x)), alone, rtol=0, atol=0)
    finally:
        torch.set_num_threads(1)


@pytest.mark.usefixtures("kernels_everywhere")
@pytest.mark.parametrize(
    ("name", "dtype"), [("t-max-avg", torch.float32), ("gem", torch.float64), ("lp", torch.bfloat16)]
)
def test_kernels_compile_for_a_hopper_gpu(name, dtype, monkeypatch, tmp_path):
    gpu = pytest.importorskip("poolbench.fast.kernels.gpu", exc_type=ImportError)
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile

    names, binaries = {torch.float32: "*fp32", torch.float64: "*fp64", torch.bfloat16: "*bf16"}, []

    def build(program):
        signature = {f"tensor{number}": names[each.dtype] for number, each in enumerate(program.layouts)}
        source = ASTSource(gpu.translate(program), signature | {"count": "i32"})
        binaries.append(compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"])
        return lambda tensors: None

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu, "build", build)
    monkeypatch.setattr(launching, "_backend", lambda x: "gpu")
    monkeypatch.setattr(launching, "_built", launching._built.__wrapped__)
    create_operator(name, channels=8).to(dtype)(
        torch.ones(2, 8, 5, 5, dtype=dtype, requires_grad=True)
    ).sum().backward()
    assert [each[:4] for each in binaries] == [b"\x7fELF"] * 2
