import pytest

from poolbench import InputError
from poolbench.analysis.gates import against_baselines, against_older

BASE = [0.900, 0.910, 0.905, 0.895, 0.902]
WOBBLE = [0.001, -0.001, 0.0005, -0.0005, 0]


def moved(by, wobble=1):
    return [value + by + wobble * each for value, each in zip(BASE, WOBBLE, strict=True)]


@pytest.mark.parametrize(
    ("ours", "better", "not_worse"),
    [
        (moved(0.02), True, True),
        (moved(0), False, True),
        (moved(-0.02), False, False),
        (moved(0, wobble=30), False, False),
        (moved(0.02)[:2], False, False),
        ([*moved(0.02)[:4], None], False, False),
    ],
)
def test_a_gate_demands_evidence(made_up, ours, better, not_worse):
    report = made_up({"s": {"new": ours, "max": BASE[: len(ours)]}})
    assert [against_baselines(report, gate).passed for gate in ("better", "not-worse")] == [better, not_worse]


def test_a_gate_with_nothing_to_compare_is_refused(made_up):
    with pytest.raises(InputError, match="no such pair"):
        against_baselines(made_up({"s": {"new": BASE}}), "better")


def test_a_sweep_is_judged_by_the_variant_that_validation_chose(made_up):
    results = {"s": {"a(1)": moved(0.05), "a(2)": moved(-0.02), "max": BASE}}
    for validation, passes in (({"a(1)": 0.8, "a(2)": 0.9}, False), ({"a(1)": 0.9, "a(2)": 0.8}, True)):
        report = made_up(results, validation=validation)
        assert {each.label for each in report.leaderboard if each.entry} == {"max", max(validation, key=validation.get)}
        assert against_baselines(report, "better").passed == passes


def test_each_setting_counts_once_in_ranks_and_records(made_up):
    report = made_up(
        {
            name: {"new": moved(by, wobble), "max": BASE}
            for name, by, wobble in (("a", 0.02, 1), ("b", 0.03, 1), ("c", 0, 0), ("d", -0.02, 1))
        }
    )
    assert [(rank.label, rank.mean_rank, rank.against) for rank in report.ranks] == [
        ("new", 1.375, {"max": (2, 1, 1)}),
        ("max", 1.625, {}),
    ]


def regression(older, newer, margin=None):
    return against_older(older, newer, None, None, margin)


@pytest.mark.parametrize(
    ("newer", "margin", "passes"),
    [
        (BASE, 0, True),
        (moved(0.02), None, True),
        (moved(-0.003), None, True),
        (moved(-0.003), 0, False),
        (moved(-0.02), None, False),
        (moved(-0.02), 0.05, True),
        (moved(0, wobble=30), None, False),
        ([0.1, 0.1, 0.1, *BASE[3:]], None, False),
        (BASE[:4], None, False),
        ([*BASE[:4], None], None, False),
    ],
)
def test_a_newer_report_passes_only_if_a_loss_beyond_the_margin_is_ruled_out(made_up, newer, margin, passes):
    assert regression(made_up({"s": {"new": BASE}}), made_up({"s": {"new": newer}}), margin).passed == passes


def test_a_rise_in_loss_is_a_regression(made_up):
    low, high = (made_up({"s": {"new": values}}, metric="loss") for values in (BASE, moved(0.05)))
    assert (regression(low, high).passed, regression(high, low).passed) == (False, True)


def test_a_newer_report_cannot_pass_by_dropping_work_or_widening_its_margin(made_up):
    older = made_up({"s": {"new": BASE, "max": BASE}, "t": {"new": BASE, "max": BASE}})
    assert not regression(older, made_up({"s": {"max": BASE}, "t": {"max": BASE}})).passed
    assert not regression(older, made_up({"s": {"new": BASE, "max": BASE}})).passed
    assert not regression(
        older, made_up({name: {"new": moved(-0.05), "max": BASE} for name in "st"}, margin=0.5)
    ).passed


def test_other_seeds_are_compared_by_welch_and_other_hardware_is_noted(made_up):
    newer = made_up({"s": {"new": moved(0.01)}}, first_seed=50)
    newer.environment.hardware = "another"
    ruling = regression(made_up({"s": {"new": BASE}}), newer)
    assert (ruling.passed, ruling.comparisons[0].test, ruling.notes) == (
        True,
        "welch",
        ["hardware was 1 and is another"],
    )


def test_reports_of_other_data_or_training_are_refused_by_name(made_up):
    older, newer = made_up({"s": {"new": BASE}}), made_up({"s": {"new": BASE}})
    newer.settings[0].config["training"]["epochs"], newer.settings[0].data = 3, "e" * 32
    with pytest.raises(InputError, match=r"the data was d+ and is e+; training.epochs was 10 and is 3"):
        regression(older, newer)


def test_an_option_that_only_one_report_knows_is_no_difference_but_a_changed_mapping_is(made_up):
    older, newer = made_up({"s": {"new": BASE}}), made_up({"s": {"new": BASE}})
    newer.settings[0].config["training"]["added_later"] = 1
    assert regression(older, newer).passed
    for report, weights in ((older, {"a": 2}), (newer, {"b": 2})):
        report.settings[0].config["training"]["class_weights"] = weights
    with pytest.raises(InputError, match="class_weights was"):
        regression(older, newer)


@pytest.mark.parametrize(("newer", "passes"), [(BASE[:4], True), (moved(-0.02)[:4], False), (BASE[:2], False)])
def test_a_report_that_chose_its_own_number_of_seeds_is_judged_on_those(made_up, newer, passes):
    stopped = made_up({"s": {"new": newer}}).model_copy(update={"stopped": "decided"})
    assert regression(made_up({"s": {"new": BASE}}), stopped).passed == passes


def test_seconds_are_compared_only_if_the_trials_ran_alone(made_up):
    alone, shared = (made_up({"s": {"new": BASE}}, metric="seconds") for _ in range(2))
    shared.recipe["metric"] = "accuracy"
    assert regression(alone, alone).passed
    for older, newer in ((alone, shared), (shared, alone)):
        with pytest.raises(InputError, match="not timed alone"):
            against_older(older, newer, None, "seconds", None)
