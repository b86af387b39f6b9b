"""Switches off each hand-written piece of `poolbench.fast` in turn, and prints how much longer its work then takes.

    python benchmarks/ablation.py [PIECE...]

A piece must gain 15% on some row, or it is not worth its upkeep. The work is a training step of a row of `run.py`, or
one operator's or backbone's pass, on one core. `frozen_backbone.py` times the shared backbone, and `gpu.py` the graphs.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from studies import CPU_STUDIES, SHAPES, Study, eight, recipe
from tabulate import tabulate

from poolbench import create_operator
from poolbench.fast.backbone.convolutions import FrozenConvolutions
from poolbench.fast.buffered_model import BufferedModel
from poolbench.fast.convolutions.dense import Dense
from poolbench.fast.convolutions.depthwise import Depthwise
from poolbench.fast.convolutions.direct import Direct, WinogradRows
from poolbench.fast.convolutions.winograd import Winograd
from poolbench.fast.fusion import layers
from poolbench.fast.kernels import planning, routines, shortcut
from poolbench.fast.paths import COMPILE, CONVOLUTIONS, KERNELS, STACKING
from poolbench.network.assembly import NetworkSpec
from poolbench.recipe.document import read
from poolbench.recipe.plan import draft_plan
from poolbench.study.timing import both_ways
from poolbench.training.devices import set_up
from poolbench.training.trial_state import TrialState
from poolbench.workers.process import ENVIRONMENT

LEAST_GAIN = 1.15
USUAL_PATHS = frozenset({STACKING, KERNELS, CONVOLUTIONS})
STUDIES = CPU_STUDIES | {"universal": Study(operators=(*eight(k=3)[:4], ("universal", 0)))}
Call = Callable[[], object]


def step(row: str, paths: frozenset[str] = USUAL_PATHS, together: bool = True) -> Call:
    """Of LeNet-5's whole cohort, or of the last operator's trial in the networks that train alone."""
    study = STUDIES[row]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "data.npz"))
        plan = draft_plan(read(recipe(study, data)))
    assert plan
    (setting,), (_, height, width, channels) = plan.settings.values(), SHAPES[study.dataset]
    variants = plan.variants if study.architecture == "lenet5" else plan.variants[-1:]
    specs = [
        NetworkSpec(setting.architecture, setting.pool, v.operator, (channels, height, width), 10) for v in variants
    ]
    trials = [TrialState(spec, setting.training, 0, torch.device("cpu")) for spec in specs]
    models = [BufferedModel(cohort, paths) for cohort in ([trials] if together else [[trial] for trial in trials])]
    for model in models:
        model.start_epoch(0)
    images = torch.rand(study.batch_size, height, width, channels).permute(0, 3, 1, 2)
    targets = torch.eye(10)[torch.arange(study.batch_size) % 10]
    return lambda: [model.step(images, targets) for model in models]


def operator(shape: Sequence[int], compiles: bool = False, **geometry: Any) -> Call:
    pool = create_operator("t-max-avg", **geometry)
    x = torch.randn(*shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    return both_ways(torch.compile(pool, dynamic=False) if compiles else pool, x, [])


def backbone() -> Call:
    from torchvision.models import resnet18

    model, images = resnet18().eval().requires_grad_(False), torch.rand(16, 224, 224, 3).permute(0, 3, 1, 2)
    convolutions = FrozenConvolutions(set(model.parameters()))

    def forward() -> object:
        with convolutions:
            return model(images)

    return forward


def never(owner: object, name: str) -> AbstractContextManager[object]:
    return patch.object(owner, name, lambda *_: None)


@contextmanager
def without_routines() -> Iterator[None]:
    """Every kernel is launched from Python."""

    def in_chunks(body: Callable[[slice], None], images: int, chunk: int, _: object) -> None:
        for start in range(0, images, chunk):
            body(slice(start, min(start + chunk, images)))

    with (
        patch.object(routines, "run", lambda function, *given: function(*given)),
        patch.object(routines, "in_chunks", in_chunks),
    ):
        yield


@contextmanager
def without_fusion() -> Iterator[None]:
    """Convolutions are still our own. Activations and BatchNorm are torch's, and each site pools by itself."""
    with ExitStack() as patches:
        for name in ("_add_batch_norm", "_add_activation", "_add_site"):
            patches.enter_context(never(layers._Planner, name))
        yield


class Piece(NamedTuple):
    rows: Sequence[str]
    switched_off: Callable[[], AbstractContextManager[object]] = nullcontext
    with_it: Callable[[str], Call] = step
    without_it: Callable[[str], Call] | None = None
    """If switching it off is not enough."""


PIECES = {
    "stacking": Piece(["headline"], without_it=partial(step, together=False)),
    "pooling kernels": Piece(["headline", "simple-cnn"], without_it=partial(step, paths=USUAL_PATHS - {KERNELS})),
    "Winograd": Piece(["simple-cnn", "skin-cnn"], partial(never, Winograd, "pays")),
    "Winograd on rows": Piece(["headline"], partial(never, WinogradRows, "pays")),
    "direct convolutions": Piece(["mnist", "simple-cnn", "mobilenet-v3"], partial(never, Direct, "pays")),
    "depthwise convolutions": Piece(["mobilenet-v3"], partial(never, Depthwise, "pays")),
    "dense layers": Piece(["headline", "resnet18"], partial(never, Dense, "pays")),
    "fusion": Piece(["headline", "simple-cnn", "skin-cnn"], without_fusion),
    "routines": Piece(["headline", "simple-cnn"], without_routines),
    "sorting": Piece(
        ["7×7 head"], partial(never, planning, "_sorted"), lambda _: operator((64, 512, 7, 7), output_size=1)
    ),
    "custom operators": Piece(
        ["3×3, compiled"], partial(never, shortcut, "describe_pool"), lambda _: operator((64, 64, 32, 32), True, size=3)
    ),
    "frozen convolutions": Piece(["frozen ResNet-18"], partial(never, Winograd, "pays"), lambda _: backbone()),
    "compiling": Piece(["module", "universal"], with_it=partial(step, paths=USUAL_PATHS | {COMPILE}), without_it=step),
}


def gain(piece: Piece, row: str) -> float:
    """The two take turns, so that both meet the same load."""
    ways = []
    for context, make in ((nullcontext, piece.with_it), (piece.switched_off, piece.without_it or piece.with_it)):
        with context():
            (call := make(row))()
        ways.append((context, call))
    best, rounds, deadline = [float("inf")] * 2, 0, time.monotonic() + 1.5
    while (rounds := rounds + 1) <= 4 or time.monotonic() < deadline:
        for number, (context, call) in enumerate(ways):
            with context():
                start = time.perf_counter()
                call()
                best[number] = min(best[number], time.perf_counter() - start)
    return best[1] / best[0]


def line(name: str) -> list[str]:
    gains = {row: gain(PIECES[name], row) for row in PIECES[name].rows}
    cells = [name, ", ".join(f"{found:.2f}× ({row})" for row, found in gains.items())]
    print(*cells, sep=": ", file=sys.stderr, flush=True)
    return [*cells, "yes" if max(gains.values()) >= LEAST_GAIN else "no"]


if __name__ == "__main__":
    if not ENVIRONMENT.keys() <= os.environ.keys():  # the allocator reads its settings when a process starts
        os.execve(sys.executable, [sys.executable, *sys.argv], ENVIRONMENT | os.environ)
    torch.set_num_threads(1)
    set_up("cpu")
    print(tabulate([line(name) for name in sys.argv[1:] or PIECES], ["piece", "gain", "earns its place"], "github"))
