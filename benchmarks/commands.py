"""Times the commands for papers and stores, on a small study and on one of 10,000 trials.

The small study is trained. The large one repeats its trials over 100 settings and 20 seeds.
"""

import json
import os
import tempfile
from contextlib import closing
from pathlib import Path

from scale import RECIPE, SEEDS, enlarge, seconds
from tabulate import tabulate

import poolbench
from poolbench.files import digest
from poolbench.results.outcome import Outcome
from poolbench.results.store import Store
from poolbench.results.studies import StudyStore

SETTINGS = 100


def prepare() -> None:
    Path("small.yaml").write_text(json.dumps(RECIPE), encoding="utf-8")
    rates = {"learning_rate": [(number + 1) / 1e4 for number in range(SETTINGS)]}
    Path("large.yaml").write_text(json.dumps(RECIPE | {"seeds": SEEDS, "training": {"epochs": 2, **rates}}), "utf-8")
    large = enlarge(poolbench.run("small.yaml", out="small", store="small/store", quiet=True), SETTINGS)
    Path("large").mkdir()
    Path("large/report.json").write_text(large.model_dump_json(), encoding="utf-8")
    small = Store(Path("small/store"))
    outcome = small.get("trials", small.keys("trials")[0], Outcome)
    assert outcome
    with closing(StudyStore(Path("large/store"), print, "large", None, {})) as store:
        store.put("trials", {digest(number): outcome for number in range(len(large.trials))})
        store.record(finished=True)


def measure() -> None:
    commands = {
        "report --table paper --format latex": "report {0} --table paper --format latex",
        "report --format bibtex": "report {0} --format bibtex",
        "store list": "store list --store {0}/store",
        "store merge, into an empty store": "store merge {0}/store --store {0}/copy",
        "store prune, of every trial": "store prune --store {0}/copy --older-than 0 --yes",
        "run --dry-run, with nothing stored": "run {0}.yaml --dry-run",
    }
    rows = [
        [title, *(seconds(*words.format(size).split()) for size in ("small", "large"))]
        for title, words in commands.items()
    ]
    print(tabulate(rows, ["command", "15 trials, s", "10,000 trials, s"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["POOLBENCH_CACHE"] = str(Path(folder, "cache"))
        prepare()
        measure()
