import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import poolbench
from poolbench.fast import fallback
from poolbench.training import checkpoint

SABOTEUR = """
    import os, time
    from poolbench.plugin import WindowOperator, hookimpl

    class Saboteur(WindowOperator):
        name = "saboteur"
        act: str
        def reduce(self, window):
            print("chatter on standard output")
            if len(window) == 16:  # only once training is under way
                if self.act == "raise":
                    raise ValueError("on purpose")
                if self.act == "exit":
                    os.kill(os.getpid(), 9)
                if self.act == "hang":
                    time.sleep(1000)
            return window.mean(-1) * (float("nan") if self.act == "nan" else 1)

    @hookimpl
    def poolbench_operators():
        return [Saboteur]
"""


def sabotaged(recipe, write, *acts):
    return recipe | {
        "plugins": [str(write("bad.py", SABOTEUR))],
        "operators": [{"name": "saboteur", "act": list(acts)}],
        "seeds": 1,
    }


def test_an_operator_that_misbehaves_fails_its_own_trials_only(command, recipe, write):
    study = sabotaged(recipe, write, "raise", "nan", "exit", "hang") | {"execution": {"timeout": 6}}
    done = command("run", write("study.yaml", json.dumps(study)), "--out", "out")
    trials = {trial.params.get("act", trial.label): trial for trial in poolbench.load_report("out").trials}
    assert {name: trial.status for name, trial in trials.items()} == {
        **dict.fromkeys(["raise", "exit", "hang"], "failed"),
        **{"nan": "diverged", "max": "ok", "avg": "ok"},
    }
    for name, cause in (
        ("raise", "ValueError: on purpose (bad.py:"),
        ("exit", "died: Killed"),
        ("hang", "no progress for 6 s"),
    ):
        assert cause in trials[name].error
        assert cause in " ".join(done.stdout.split())
    assert (done.returncode, "chatter" in done.stdout, "Traceback" in done.stderr) == (1, False, False)


def test_fail_fast_stops_at_the_first_failure(run, recipe, write):
    report = run(sabotaged(recipe, write, "nan") | {"seeds": 4}, fail_fast=True)
    assert (report.partial, len(report.trials)) == (True, 3)


def test_running_out_of_memory_halves_the_cohort(run, recipe, trained, monkeypatch):
    def cramped(cohort, *rest, train=fallback.train):
        if len(cohort.trials) > 2:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return train(cohort, *rest)

    monkeypatch.setattr(fallback, "train", cramped)
    assert run(recipe | {"operators": ["alpha", "min"], "seeds": 1}).ok
    assert [len(cohort.trials) for cohort in trained] == [4, 2, 2]


@pytest.mark.parametrize("damaged", [False, True])
def test_a_checkpoint_brings_back_all_that_training_needs(run, recipe, numbers, monkeypatch, damaged):
    recipe |= {"architecture": {"name": "speedrun-cnn", "width": 4}, "operators": ["stochastic", "gem"], "seeds": 1}
    recipe |= {"training": {"epochs": 4, "schedule": "plateau", "plateau_patience": 1}, "augment": {"crop": 1}}
    recipe |= {"execution": {"checkpoint_seconds": 0}}
    expected, epochs = numbers(run(recipe, store="unbroken")), []

    def save(path, trials, save=checkpoint.save):
        save(path, trials)
        epochs.append(len(trials[0].progress.history))
        if epochs == [1, 2]:
            path.write_bytes(path.read_bytes()[: 1000 if damaged else None])
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save", save)
    with pytest.raises(KeyboardInterrupt):
        run(recipe)
    assert numbers(run(recipe)) == expected
    assert epochs == ([1, 2, 1, 2, 3, 4] if damaged else [1, 2, 3, 4])
    assert list(Path(".poolbench/checkpoints").iterdir()) == []


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_after_any_signal_no_worker_lives_on_and_the_same_command_ends_with_the_same_numbers(recipe, write, numbers):
    study = recipe | {"seeds": 8, "training": {"epochs": 20}, "execution": {"checkpoint_seconds": 0}}
    path = write("study.yaml", json.dumps(study))

    def start(*more):
        return subprocess.Popen(
            [sys.executable, "-m", "poolbench", "run", path, "--workers", "1", *more], stderr=subprocess.PIPE, text=True
        )

    def finished():
        return len(list(Path(".poolbench/trials").glob("*.json")))

    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        before, process = finished(), start("--out", "out")
        wait_for(lambda before=before: finished() >= before + 3)
        time.sleep(0.2)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
        assert workers
        wait_for(lambda workers=workers: all(map(is_gone, workers)), seconds=10)
        if number != signal.SIGKILL:
            report = poolbench.load_report("out")
            assert (process.returncode, report.partial, len(report.trials) > before) == (130, True, True)

    # Two runs finish the study at once, in the one store.
    sharing = [start("--out", "out"), start("--out", "twin")]
    assert [(process.communicate()[1].count("damaged"), process.returncode) for process in sharing] == [(0, 0)] * 2
    unbroken = poolbench.run(path, store="unbroken", quiet=True)
    assert numbers(poolbench.load_report("out")) == numbers(poolbench.load_report("twin")) == numbers(unbroken)


def test_only_workers_build_or_run_an_operator(recipe, write, tmp_path):
    source = """
        import os
        from pathlib import Path
        from poolbench.plugin import WindowOperator, hookimpl

        class Spy(WindowOperator):
            name = "spy"

            def build(self, channels, geometry):
                Path(FOLDER, f"{os.getpid()}.pid").touch()
                return super().build(channels, geometry)

            def reduce(self, window):
                Path(FOLDER, f"{os.getpid()}.pid").touch()
                return window.amin(-1)

        @hookimpl
        def poolbench_operators():
            return [Spy]
    """
    plugin = write("spy.py", source.replace("FOLDER", repr(str(tmp_path))))
    recipe |= {"plugins": [plugin], "operators": ["spy"], "baselines": [], "seeds": 1, "training": {"epochs": 1}}
    assert poolbench.run(recipe, out="out", workers=1, quiet=True).ok
    callers = {int(path.stem) for path in tmp_path.glob("*.pid")}
    assert callers
    assert os.getpid() not in callers
