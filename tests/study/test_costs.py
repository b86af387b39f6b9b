"""Clocks are made up here, so that no test depends on the machine's speed."""

import random
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from poolbench.study import stopwatch
from poolbench.study.latency import count_multiply_adds
from poolbench.study.stopwatch import steady_figures
from poolbench.training.cohort import WorkerContext

CONTEXT = WorkerContext(torch.device("cpu"))


def test_bursts_and_drift_of_load_leave_a_ratio_as_it_is(monkeypatch):
    turns, chance = count(), random.Random(0)

    def seconds_of(call, device):
        load = 1 + next(turns) / 300
        return call() * load * (chance.uniform(2, 10) if chance.random() < 0.3 else 1)

    monkeypatch.setattr(stopwatch, "seconds_of", seconds_of)
    found = steady_figures({"max": lambda: 2e-4, "mine": lambda: 2.6e-4}, CONTEXT, against={"mine": "max"})["mine"]
    assert found.is_steady
    assert found.value == pytest.approx(1.3, rel=0.03)


def test_time_that_went_to_another_program_does_not_count(monkeypatch):
    clocks = {"wall": 0.0, "own": 0.0, "interruptions": 0}
    clock = SimpleNamespace(perf_counter=lambda: clocks["wall"], thread_time=lambda: clocks["own"])
    monkeypatch.setattr(stopwatch, "time", clock)
    monkeypatch.setattr(stopwatch, "_interruptions", lambda: clocks["interruptions"])
    monkeypatch.setattr(stopwatch, "_has_fine_thread_clock", lambda: True)
    assert stopwatch.seconds_of(lambda: clocks.update(wall=8, own=2, interruptions=1), CONTEXT.device) == 2
    assert stopwatch.seconds_of(lambda: clocks.update(wall=11, own=3), CONTEXT.device) == 3  # it waited by choice


def test_on_a_gpu_the_kernels_are_queued_behind_a_wait_and_timed_by_events(monkeypatch):
    queue = []
    event = SimpleNamespace(record=lambda: queue.append("event"), synchronize=lambda: None, elapsed_time=lambda end: 2)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: queue.append("wait"))
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    assert stopwatch.seconds_of(lambda: queue.append("kernels"), torch.device("cuda")) == 0.002
    assert queue[-4:] == ["wait", "event", "kernels", "event"]


@pytest.mark.usefixtures("with_costs")
def test_an_unsteady_figure_is_neither_stored_nor_shown_and_a_steady_one_is_kept(cli, run, recipe, monkeypatch):
    recipe |= {"seeds": 1, "training": {"epochs": 1}}
    monkeypatch.setattr(stopwatch, "MOST_SPREAD", 0.1)
    figures = iter(stopwatch.Figure(7.654321, 0.5) for _ in count())
    with monkeypatch.context() as patch:
        patch.setattr(stopwatch.Figure, "of", lambda blocks: next(figures))
        patch.setattr(stopwatch, "_MOST_BLOCKS", 5)
        operators = run(recipe, out="out").settings[0].operators
        assert "unsteady" in cli("speed", "avg", "--shape", "2,2,4,4").stdout
    assert {(each.cost, each.latency, each.multiply_adds) for each in operators} == {(None, None, 415_932)}
    assert not any(b"7.654321" in file.read_bytes() for file in Path(".poolbench/costs").iterdir())
    assert "not steady" in cli("report", "out").stdout
    for seconds in (0.002, 0.009):
        monkeypatch.setattr(stopwatch, "seconds_of", lambda call, device, seconds=seconds: seconds)
        operators = run(recipe).settings[0].operators
        assert {(each.cost, each.cost_spread, each.latency) for each in operators} == {(1, 0, 0.002)}


def test_a_call_whose_time_keeps_changing_is_unsteady(monkeypatch):
    turns = count(1)
    monkeypatch.setattr(stopwatch, "seconds_of", lambda call, device: call())
    found = steady_figures({"even": lambda: 0.01, "slowing": lambda: 0.01 * 1.1 ** next(turns)}, CONTEXT)
    assert (found["even"].is_steady, found["slowing"].is_steady) == (True, False)


@torch.no_grad()
def test_multiply_adds_include_attention():
    tokens, width, hidden = 5, 8, 16
    layer = nn.TransformerEncoderLayer(width, 2, hidden, batch_first=True).eval()
    by_hand = tokens * (4 * width**2 + 2 * tokens * width + 2 * width * hidden)
    assert count_multiply_adds(layer, torch.rand(1, tokens, width)) == by_hand
