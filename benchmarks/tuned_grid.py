"""The tuned script, over a grid of operators and learning rates.

Usage: tuned_grid.py STUDY_AS_JSON DATA.npz compiled|eager TRIALS_AS_JSON, where a trial is [choice, seed, rate].
Prints each trial's validation accuracy, test accuracy and seconds, as JSON.
"""

import json
import sys
import time

from studies import Choice
from tuned import in_processes, scores


def timed(choice: Choice, seed: int, rate: float) -> tuple[float, float, float]:
    start = time.perf_counter()
    return *scores(choice, seed, rate), time.perf_counter() - start


if __name__ == "__main__":
    trials = json.loads(sys.argv[4])
    # Consecutive trials share an operator, so a process compiles only the operators that it trains.
    together = sum(choice == trials[0][0] for choice, _, _ in trials) if sys.argv[3] == "compiled" else 1
    print(json.dumps(in_processes(timed, trials, together)[0]))
