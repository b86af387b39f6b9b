"""What a report says of the fast paths: which served each variant, and why the others did not."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from poolbench.fast.backbone.cutting import NOTHING_FROZEN
from poolbench.fast.paths import BACKBONE, GRAPH, STACKING
from poolbench.recipe.plan import Trial
from poolbench.render.blocks import counted, listed
from poolbench.results.outcome import Outcome
from poolbench.study.preflight import Preflight


def combined_paths(outcomes: Iterable[Outcome]) -> dict[str, str | None]:
    """For each path: None if it served in any of these trials, or else why it did not in the first."""
    paths: dict[str, str | None] = {}
    for outcome in outcomes:
        for path, reason in outcome.fast_paths.items():
            paths[path] = reason and paths.get(path, reason)
    return paths


def path_notes(preflight: Preflight, outcomes: Mapping[Trial, Outcome]) -> list[str]:
    """Notes on what makes a study much slower than it could be, and on every path that was given up in training."""
    refused: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for networks in preflight.networks.values():
        for label, network in networks.items():
            if network.is_frozen and (cause := network.ruled_out.get(BACKBONE, NOTHING_FROZEN)) != NOTHING_FROZEN:
                refused["with its frozen backbone in every step", cause][label] = None
            elif reason := network.ruled_out.get(STACKING):
                refused["one trial at a time", reason][label] = None
            elif reason := network.ruled_out.get(GRAPH):
                refused["without a CUDA graph", reason][label] = None
    notes = [
        f"With {listed(list(labels))}, the network trains {how} ({reason})" for (how, reason), labels in refused.items()
    ]

    retrained: dict[tuple[str, str], list[Mapping[str, str]]] = defaultdict(list)
    for trial, outcome in outcomes.items():
        if outcome.paths_given_up:
            retrained[trial.setting_name, trial.variant.label].append(outcome.paths_given_up)
    for (setting, label), given_up in retrained.items():
        paths = listed(list(dict.fromkeys(path for own in given_up for path in own)))
        reason, trials = next(iter(given_up[0].values())), counted(len(given_up), "trial")
        notes.append(f"{label} in {setting}: {trials} started again without {paths} ({reason})")
    return notes
