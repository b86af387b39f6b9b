"""Whatever an operator's code does, the default run gives the numbers of the plain one."""

import runpy
from pathlib import Path

import pytest

import poolbench
from poolbench.operators import poolbench_operators
from poolbench.training import checkpoint

pytestmark = pytest.mark.usefixtures("kernels_everywhere")

PLUGIN = Path(__file__).with_name("plugins") / "quirky_operators.py"
QUIRKS = runpy.run_path(str(PLUGIN))
SHARED_SCHEDULE = """
    import torch
    from poolbench.plugin import WindowOperator, hookimpl

    class Schedule:
        steps = 0

    class Scheduled(WindowOperator):
        name = "scheduled"
        copy_number: int

        def sample(self, window):
            Schedule.steps += len(window) >= LEAST_IMAGES
            return self.reduce(window)

        def reduce(self, window):
            return torch.lerp(window.mean(-1), window.amax(-1), min(1, Schedule.steps / 40))

    @hookimpl
    def poolbench_operators():
        return [Scheduled]
"""


@pytest.fixture
def study(small_study):
    return small_study | {"plugins": [PLUGIN], "architecture": "lenet5", "baselines": ["max"]}


@pytest.mark.parametrize("quirk", QUIRKS["REDUCTIONS"])
def test_a_quirky_reduction_trains_as_it_is_written(quirk, study, same_as_plain):
    report = same_as_plain(study | {"operators": [{"name": "reduction", "quirk": quirk}]})
    assert (report.settings[0].operators[0].fast_paths["kernels"] is None) == (quirk in QUIRKS["SERVED"])


@pytest.mark.parametrize("what", ["skips-its-weight", "draws-a-number"])
def test_what_happens_between_two_audits_changes_no_number(what, study, same_as_plain):
    study |= {"architecture": {"name": "lenet5", "dropout": 0.3}, "validation": 0.1}
    same_as_plain(study | {"operators": [{"name": "sometimes", "what": what}]})


def test_every_built_in_operator_is_stacked_and_agrees(study, same_as_plain):
    names = [each.name for each in poolbench_operators() if not (each.head_only or each.own_shape)]
    study["training"]["epochs"] = 1
    report = same_as_plain(
        study
        | {"operators": [each for each in names if each not in ("identity", "module", "per-site")], "baselines": []}
    )
    assert not any(trial.paths_given_up for trial in report.trials)
    assert {operator.fast_paths["stacking"] for operator in report.settings[0].operators} == {None}


@pytest.mark.parametrize("operator", ["annealed", "scaled"])
def test_state_belongs_to_one_trial_and_survives_a_kill(operator, study, run, numbers, same_as_plain, monkeypatch):
    study |= {"operators": [operator], "baselines": [], "execution": {"checkpoint_seconds": 0}}
    sweep = same_as_plain(study | {"training": study["training"] | {"learning_rate": [0.003, 0.01]}})
    assert "it keeps state in" in sweep.settings[0].operators[0].fast_paths["stacking"]
    saves, save = [], checkpoint.save

    def save_and_stop(path, trials):
        save(path, trials)
        saves.append(path.exists())
        if len(saves) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run(study, store="killed")
    assert list(numbers(run(study, store="killed")).values()) == list(numbers(sweep).values())[1:]
    assert saves == [True] * 3


@pytest.mark.parametrize("least_images", [0, 16], ids=["found-before-training", "found-after-training"])
def test_state_in_a_class_is_not_shared_between_trials(least_images, study, write, numbers):
    plugin = write("scheduled.py", SHARED_SCHEDULE.replace("LEAST_IMAGES", str(least_images)))
    study |= {"plugins": [plugin], "operators": [{"name": "scheduled", "copy_number": [1, 2]}], "baselines": []}
    report = poolbench.run(study, quiet=True, workers=1)
    first, second = numbers(report).values()
    assert (first[0], first) == ("ok", second)
    assert report.settings[0].operators[0].fast_paths["kernels"] == "it keeps state in Schedule.steps"
