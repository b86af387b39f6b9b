"""How soon a tuned verdict comes: poolbench, against the tuned script on the same grid with every seed of the cap.

python benchmarks/verdict.py [decided] [answered] [eager] [compiled] [verdicts]

POOLBENCH_DATA must hold cifar10.npz. `decided` and `answered` are poolbench's two ways to stop.
The script's time is scaled up from one seed of the whole grid. For `verdicts`,
the script chooses on a few seeds of the grid, and then trains its choices on all seeds.
"""

import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from scipy import stats
from studies import Choice, Study, arrays, recipe
from timing import HERE, run_cold

import poolbench

CAP, CHOOSING_SEEDS, RATES = 30, 2, (0.0003, 0.001, 0.003)
BASELINES = (("max", 0), ("avg", 0), ("avg-topk", 2), ("t-max-avg", 2))
ALPHAS = (0.1, 0.3, 0.5)
STUDY = Study(operators=(*BASELINES, *(("alpha", alpha) for alpha in ALPHAS)), images=20_000)
TARGET = 10

Trial = tuple[Choice, int, float]
"""An operator, a seed and a learning rate."""


def write_data(folder: Path) -> Path:
    """A part of the training images, and all the test images."""
    whole = arrays(replace(STUDY, images=None))
    data = arrays(STUDY) | {name: whole[name] for name in ("x_test", "y_test")}
    np.savez(folder / "data.npz", allow_pickle=False, **data)
    return folder / "data.npz"


def time_poolbench(data: Path, when: str) -> float:
    study = recipe(STUDY, data) | {
        "operators": [{"name": "alpha", "alpha": ALPHAS}],
        "tune": {"learning_rate": RATES},
        "seeds": "auto",
        "stopping": {"max_seeds": CAP, "when": when},
    }
    (folder := data.parent / when).mkdir()
    (folder / "recipe.yaml").write_text(json.dumps(study), encoding="utf-8")
    _, seconds = run_cold(["-m", "poolbench", "run", "recipe.yaml", "--out", "out", "--device", "cpu"], folder)
    report = poolbench.load_report(folder / "out")
    print(
        f"poolbench, {when}: {seconds:.0f} s for {len(report.tuning)} trials to tune and {len(report.trials)} to test"
    )
    print("  chose", ", ".join(f"{each.label} at {each.learning_rate}" for each in report.leaderboard))
    for pair in report.comparisons:
        print(f"  against {pair.baseline}: {100 * (pair.difference or 0):+.2f}, {pair.verdict}, {pair.seeds} seeds")
    return seconds


def run_script(trials: Sequence[Trial], data: Path, mode: str) -> tuple[dict[Trial, list[float]], float]:
    """Each trial's validation accuracy, test accuracy and seconds, and the seconds of the whole process."""
    command = [str(HERE / "tuned_grid.py"), json.dumps(asdict(STUDY)), str(data), mode, json.dumps(trials)]
    output, seconds = run_cold(command, data.parent)
    return dict(zip(trials, json.loads(output), strict=True)), seconds


def time_script(data: Path, mode: str) -> float:
    """Starting and compiling count once: every further trial takes its operator's shortest time, on a busy core."""
    results, seconds = run_script(list(itertools.product(STUDY.operators, [0], RATES)), data, mode)
    shortest = [min(results[choice, 0, rate][2] for rate in RATES) for choice in STUDY.operators]
    whole = seconds + sum(shortest) * len(RATES) * (CAP - 1) / len(os.sched_getaffinity(0))
    print(f"script, {mode}: about {whole:.0f} s for {len(results) * CAP} trials; {len(results)} took {seconds:.0f} s")
    return whole


def script_verdicts(data: Path) -> None:
    """By paired t tests and Holm's method, as the script's author would judge."""
    results, _ = run_script(list(itertools.product(STUDY.operators, range(CHOOSING_SEEDS), RATES)), data, "eager")

    def validation(variant: tuple[Choice, float]) -> float:
        return statistics.fmean(results[variant[0], seed, variant[1]][0] for seed in range(CHOOSING_SEEDS))

    by_name = itertools.groupby(STUDY.operators, key=lambda choice: choice[0])
    chosen = [max(itertools.product(choices, RATES), key=validation) for _, choices in by_name]
    rest = [(choice, seed, rate) for choice, rate in chosen for seed in range(CHOOSING_SEEDS, CAP)]
    results |= run_script(rest, data, "eager")[0]
    *baselines, candidate = np.array([[results[each, seed, rate][1] for seed in range(CAP)] for each, rate in chosen])
    plain = np.array([stats.ttest_rel(candidate, baseline).pvalue for baseline in baselines])
    order, adjusted = plain.argsort(), np.empty(len(plain))
    adjusted[order] = np.maximum.accumulate(plain[order] * np.arange(len(plain), 0, -1))
    print("tuned script\n  chose", ", ".join(f"{choice} at {rate}" for choice, rate in chosen))
    for (name, _), baseline, p in zip(BASELINES, baselines, adjusted, strict=True):
        lead = (candidate - baseline).mean()
        verdict = "inconclusive" if p >= 0.05 else "better" if lead > 0 else "worse"
        print(f"  against {name}: {100 * lead:+.2f}, {verdict}, {CAP} seeds")


def main() -> None:
    if "POOLBENCH_DATA" not in os.environ:
        sys.exit("Set POOLBENCH_DATA to a folder that holds cifar10.npz: on noise there is no verdict to reach.")
    ways = sys.argv[1:] or ["decided", "answered", "eager", "compiled", "verdicts"]
    with tempfile.TemporaryDirectory() as folder:
        data = write_data(Path(folder))
        ours = {when: time_poolbench(data, when) for when in ("decided", "answered") if when in ways}
        theirs = [time_script(data, mode) for mode in ("eager", "compiled") if mode in ways]
        for when, seconds in ours.items() if theirs else ():
            print(f"{when} {min(theirs) / seconds:.1f}× sooner; the target is {TARGET}×")
        if "verdicts" in ways:
            script_verdicts(data)


if __name__ == "__main__":
    main()
