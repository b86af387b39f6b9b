"""Checks of a setting that need its data and its networks."""

from collections.abc import Mapping
from dataclasses import dataclass

from poolbench.datasets.cache import Decoded
from poolbench.errors import Problems, suggestion
from poolbench.recipe.plan import Plan, Variant
from poolbench.study.inspection import NetworkInfo


@dataclass(frozen=True)
class SettingChecks:
    plan: Plan
    name: str
    data: Decoded
    networks: Mapping[str, NetworkInfo]
    """By the label of a variant."""
    problems: Problems

    def run(self) -> list[str]:
        """Add what makes the setting unusable to `problems`, and return notes on the rest."""
        self._check_names()
        document, architecture = self.plan.document, self.plan.settings[self.name].architecture
        where = document.where(("pool" if "pool" in document.values else "architecture",))
        if reason := self._single_values():
            self.problems.add(where, f"{architecture.name}: {reason}")
            return []
        for variant in self.plan.variants:
            network = self.networks[variant.label]
            if network.problem and network.about_operator:
                self.problems.add(variant.where, f"{variant.operator.name}: {network.problem}")
            elif network.problem:
                self.problems.add(where, f"{architecture.name}: {network.problem}")
        candidates = [variant for variant in self.plan.variants if variant.role == "candidate"]
        notes = [note for candidate in candidates if (note := self._check_same_function(candidate))]
        return notes + self._remarks(architecture.name)

    def _remarks(self, architecture: str) -> list[str]:
        """A pool that stays as it is, though `all` might be taken to cover it, must not go unnoticed."""
        notes, sites = [], self.plan.settings[self.name].pool.sites
        for pool in next((network.pools for network in self.networks.values() if network.pools), []):
            if pool.obstacle and pool.downsamples and "all" in ([sites] if isinstance(sites, str) else sites):
                notes.append(f"{architecture}: {pool.where} is not swapped, since {pool.obstacle}")
        for remark in dict.fromkeys(remark for network in self.networks.values() for remark in network.remarks):
            labels = [label for label, network in self.networks.items() if remark in network.remarks]
            notes.append(f"{architecture if len(labels) == len(self.networks) else ', '.join(labels)}: {remark}")
        return notes

    def _check_names(self) -> None:
        """Every class and layer that the recipe names must exist."""
        setting, classes = self.plan.settings[self.name], self.data.classes
        training = setting.training
        weighted = training.class_weights if isinstance(training.class_weights, dict) else {}
        named = [(("training", "class_weights"), "class", word, classes) for word in weighted]
        if (positive := setting.evaluation.positive_class) is not None:
            named.append((("evaluation", "positive_class"), "class", positive, classes))
        layers = next((network.layers for network in self.networks.values() if network.layers), None)
        if training.l2 and layers:
            named.append((("training", "l2"), "layer", training.l2.layer, tuple(layers)))
        for keys, kind, word, known in named:
            if word not in known:
                self.problems.add(self.plan.document.where(keys), f"no {kind} {word!r}: {suggestion(word, known)}")

    def _check_same_function(self, candidate: Variant) -> str | None:
        """A candidate that is the same function as all baselines is a problem; as only some, it gets a note.

        So does a sweep of a baseline's own operator, which may well pass through the baseline's parameters.
        """
        function = self.networks[candidate.label].function
        baselines = [variant.label for variant in self.plan.variants if variant.role == "baseline"]
        if not function or not (same := [label for label in baselines if self.networks[label].function == function]):
            return None
        fact = f"{candidate.label} is the same function as {' and '.join(same)} in {self.name}"
        own_kind = [each.label for each in self.plan.variants if each.operator.name == candidate.operator.name]
        if len(same) == len(baselines) and not (candidate.sweep and set(same) <= set(own_kind)):
            self.problems.add(candidate.where, f"{fact}, so the comparison cannot differ: change or remove it")
        return fact

    def _single_values(self) -> str | None:
        """Why no operator can differ from another, if that is because no window holds a choice."""
        swaps = next((network.swaps for network in self.networks.values() if network.swaps), None)
        operators = [variant.operator for variant in self.plan.variants]
        if len(operators) < 2 or not swaps:
            return None
        if any(swap.geometry.side(extent) > 1 for swap in swaps for extent in swap.before[1:]):
            return None
        if any(not (operator.windowed or operator.name == "identity") for operator in operators):
            return None
        swap = swaps[0]
        cause = f"output_size: {swap.geometry.output_size}" if swap.geometry.output_size else "size: 1"
        return (
            f"{cause} on the {swap.before[1]}×{swap.before[2]} map at {swap.site} makes every window one value, so all"
            " operators are the same function and the comparison cannot differ:"
            " use a larger window, or swap other sites"
        )
