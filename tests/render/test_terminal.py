import io
import re

import pytest
from rich.console import Console

from poolbench.render.summary import summary
from poolbench.render.terminal import show

GOOD, BASE = [0.95, 0.962, 0.955], [0.9, 0.91, 0.905]
NAMES = [
    "detail-preserving",
    "t-max-avg(threshold=0.75, condition=all)",
    "my-rather-long-plugin-operator(temperature=2.5)",
]


def lines_of(report, width, **options):
    console = Console(file=io.StringIO(), width=width, highlight=False, **options)
    show(summary(report, brief=True), console)
    return console.file.getvalue().splitlines()


@pytest.mark.parametrize("width", [40, 60, 80, 120])
def test_names_break_only_between_their_words(made_up, width):
    report = made_up(
        {"s": {**dict.fromkeys(NAMES, GOOD), "fractional-max": BASE}}, baselines=["fractional-max", NAMES[1]]
    )
    lines = lines_of(report, width)
    assert max(map(len, lines)) <= width
    whole = {word for name in [*NAMES, "fractional-max"] for word in re.findall(r"[\w.=-]+", name)}
    shown = {word.rstrip(".") for line in lines for word in re.findall(r"[\w.=-]+", line)}
    assert whole <= shown
    pieces = {word for word in shown - whole if len(word) > 3 and any(word in each for each in whole)}
    assert pieces <= {"operator"}  # a header


def test_the_method_is_one_dim_line_after_the_answer(made_up):
    report = made_up({"s": {"new": GOOD, "max": BASE}})
    answer, method, gap = lines_of(report, 80, force_terminal=True, color_system="standard")[:3]
    assert "new is better than max" in answer
    assert method == "\x1b[2mPaired t at 5%, adjusted for 1 comparison; equivalent is ±0.5 points.\x1b[0m"
    assert gap == ""
