import json
import re
from xml.etree import ElementTree

import pytest

from poolbench.analysis.leaderboard import analyse
from poolbench.render.answer import answer

GOOD, BASE, WILD = [0.95, 0.961, 0.955, 0.95], [0.9, 0.91, 0.905, 0.901], [0.99, 0.8, 0.95, 0.9]


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        (
            {"new": GOOD, "max": BASE, "avg": GOOD},
            "On accuracy, new is better than max; equivalent to avg, to within 0.5 points.",
        ),
        ({"new": GOOD, "other": WILD, "max": BASE}, "On accuracy, new is better than every baseline."),
        (
            {"new": BASE, "other": BASE, "max": GOOD},
            "On accuracy, none of the 2 candidates is better than every baseline.",
        ),
        (
            {"new": BASE, "other": WILD, "max": GOOD},
            "On accuracy, none of the 2 candidates is shown to be better than every baseline.",
        ),
        ({"new": [None] * 4, "max": BASE}, "No verdict: new has 4 failed of 4 trials."),
        (
            {"new": GOOD, "max": BASE, "avg": [*BASE[:3], None]},
            "On accuracy, new is better than max. There is no verdict where avg has 1 failed of 4 trials.",
        ),
        (
            {"new": GOOD[:2], "max": BASE[:2]},
            "On accuracy, new is inconclusive against max. A test needs at least 3 seeds.",
        ),
        ({"new": GOOD}, "new leads in s, with accuracy 95.40%."),
    ],
)
def test_the_answer_is_a_sentence_or_two(made_up, results, expected):
    assert answer(made_up({"s": results}, baselines=["max", "avg"])) == expected


def test_the_answer_says_which_limit_ended_the_study(made_up):
    report = made_up({"s": {"new": WILD, "max": BASE}})
    report.recipe["stopping"] = {"max_seeds": 4, "minutes": 0.5}
    for reason, limit in (("max_seeds", "max_seeds: 4"), ("minutes", "minutes: 0.5")):
        assert limit in answer(analyse(report.model_copy(update={"stopped": reason})))


def test_the_answer_admits_that_only_the_candidate_was_tuned(made_up):
    results, validation = {"a(1)": GOOD, "a(2)": BASE, "max": BASE}, {"a(1)": 0.9, "a(2)": 0.8}
    assert answer(made_up({"s": results}, validation=validation)).endswith("swept, while max went untuned.")


@pytest.mark.parametrize(
    ("words", "opening"),
    [
        (["compare"], lambda text: text),
        (["compare", "--require", "better", "--format", "markdown"], lambda text: text.split("\n\n")[1]),
        (["compare", "--format", "json"], lambda text: next(iter(json.loads(text).values()))),
        (["compare", "--format", "junit"], lambda text: ElementTree.fromstring(text)[0][0][0].get("value")),
        (["report"], lambda text: text.split("\n\n")[1]),
        (["report", "--format", "latex"], lambda text: text.split("\n\n")[1]),
        (["report", "--format", "html"], lambda text: re.search("<p.*?>(.*)", text)[1]),
    ],
)
def test_the_answer_comes_first(made_up, cli, write, words, opening):
    report = write("report.json", made_up({"s": {"new": GOOD, "max": BASE}}).model_dump_json())
    assert opening(cli(*words, report).stdout).startswith("On accuracy, new is better than max.")


def test_two_reports_get_an_answer_too(made_up, cli, write):
    good, base = (
        write(f"{name}.json", made_up({"s": {"new": values}}).model_dump_json())
        for name, values in (("good", GOOD), ("base", BASE))
    )
    assert [cli("compare", *files).stdout.splitlines()[0] for files in ((good, good), (base, good), (good, base))] == [
        "Every operator's accuracy is unchanged.",
        "On accuracy, no operator has lost more than 0.5 points.",
        "The newer report fails on new (worse).",
    ]
