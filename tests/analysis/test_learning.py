"""Networks that learned nothing, and operators that are in effect the same."""

import numpy as np
import pytest

from poolbench.analysis.gates import against_baselines, against_older
from poolbench.analysis.leaderboard import analyse
from poolbench.render.answer import answer

LEARNED, ONE_CLASS, GUESSING = [[780, 20], [30, 170]], [[800, 0], [200, 0]], [[400, 400], [98, 102]]
WEIGHTED = [[560, 240], [40, 160]]
"""Less accurate than always predicting the commonest class, yet far better than guessing."""
SCORES = [0.9, 0.91, 0.9, 0.92]


@pytest.fixture
def with_confusions(made_up):
    def with_confusions(confusions, metric="accuracy"):
        report = made_up({"s": {"new": np.add(SCORES, [0.05, 0.051, 0.05, 0.049]), "max": SCORES}}, metric=metric)
        for trial in report.trials:
            trial.confusion = confusions[trial.seed] if trial.label == "new" else LEARNED
        return analyse(report)

    return with_confusions


@pytest.mark.parametrize(
    ("confusions", "metric", "cause"),
    [
        ([ONE_CLASS] * 4, "accuracy", "new learned nothing (it predicts one class for every image)"),
        ([GUESSING] * 4, "accuracy", "not shown to beat always predicting the commonest class"),
        ([LEARNED, LEARNED, ONE_CLASS, ONE_CLASS], "accuracy", "new learned nothing in 2 of 4 trials"),
        ([LEARNED, LEARNED, LEARNED, ONE_CLASS], "shift_consistency", "new learned nothing in 1 of 4 trials"),
    ],
)
def test_a_network_that_learned_nothing_gets_no_verdict_passes_no_gate_and_does_not_lead(
    with_confusions, confusions, metric, cause
):
    report = with_confusions(confusions, metric)
    assert (report.comparisons[0].verdict, report.leaderboard[0].label) == ("nothing-learned", "max")
    assert cause in answer(report)
    assert not against_baselines(report, "not-worse").passed
    assert not against_older(with_confusions([LEARNED] * 4, metric), report, None, None, None).passed


def test_still_learning_nothing_is_not_a_pass(with_confusions):
    report = with_confusions([ONE_CLASS] * 4)
    assert not against_older(report, report, None, None, None).passed


def test_a_reference_that_learned_nothing_is_named_as_the_cause(with_confusions):
    ruling = against_older(with_confusions([ONE_CLASS] * 4), with_confusions([LEARNED] * 4), "better", None, None)
    assert ruling.comparisons[0].note.startswith("in the older report, new learned nothing")


@pytest.mark.parametrize("confusions", [[WEIGHTED] * 4, [LEARNED, LEARNED, LEARNED, ONE_CLASS]])
def test_class_weights_or_a_rare_collapse_still_get_a_verdict(with_confusions, confusions):
    assert with_confusions(confusions).comparisons[0].verdict == "better"


def test_noise_trained_for_real_gets_no_verdict(cli, write):
    np.savez(
        "noise.npz", x=np.random.default_rng(0).integers(0, 255, (100, 32, 32), np.uint8), y=np.arange(100) % 5 == 0
    )
    text = "{dataset: {name: npz, path: noise.npz}, architecture: lenet5, operators: [avg], baselines: [max], seeds: 3}"
    done = cli("run", write("noise.yaml", text), "--set", "training.epochs=1")
    assert done.stdout.startswith("No verdict: avg learned nothing")
    assert cli("compare", "results/noise", "--require", "not-worse").exit_code == 1


def test_operators_whose_results_coincide_in_most_trials_get_a_note(made_up):
    report = made_up({"s": {"t-max-avg": [*SCORES[:3], 0.8], "avg-topk": SCORES, "max": [*SCORES[:2], 0.7, 0.7]}})
    (note,) = report.notes
    assert "t-max-avg and avg-topk give the same results in 3 of 4 trials" in note
    assert "threshold" in note


def test_many_operators_that_coincide_share_one_note(made_up):
    (note,) = made_up({"s": dict.fromkeys("abcd", SCORES)}).notes
    assert note.startswith("a, b, c and d give the same results in most trials")
