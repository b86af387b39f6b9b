"""Everything that can be known before training: the data, the splits and each network's shapes."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from pydantic import BaseModel

from poolbench.datasets import cache
from poolbench.datasets.cache import Decoded
from poolbench.datasets.splits import draw
from poolbench.errors import InputError, suggestion
from poolbench.files import digest
from poolbench.network.assembly import NetworkSpec
from poolbench.recipe.plan import Plan, Trial, Variant
from poolbench.recipe.sections import Setting
from poolbench.results.store import Store
from poolbench.study.dispatch import START_SECONDS, Dispatcher
from poolbench.study.inspection import NetworkInfo, probe
from poolbench.study.keys import StoreKeys, engine_version
from poolbench.workers.process import JobFailure

_MANY_IMAGES = 50_000
"""Over all trials and epochs."""


class Sizes(BaseModel):
    train: int
    validation: int
    test: int


@dataclass
class Survey:
    """By the name of a setting."""

    data: dict[str, Decoded] = field(default_factory=dict)
    sizes: dict[str, Sizes] = field(default_factory=dict)
    outlines: dict[str, dict[Variant, NetworkInfo]] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    fresh: dict[str, BaseModel] = field(default_factory=dict)
    """Findings that are not in the store yet."""

    def outline(self, trial: Trial) -> NetworkInfo:
        return self.outlines[trial.setting_name][trial.variant]


@dataclass
class Surveyor:
    """Problems go to the plan's document, so that they are reported together."""

    plan: Plan
    keys: StoreKeys
    store: Store
    dispatcher: Dispatcher
    say: Callable[[str], None]
    for_gpu: bool
    found: Survey = field(default_factory=Survey)

    def survey(self) -> Survey:
        self._load_data()
        usable = {name: setting for name, setting in self.plan.settings.items() if name in self.found.data}
        splits: dict[str, Sizes] = {}
        for name, setting in usable.items():
            with self._at("split" if "split" in self.plan.document.values else "dataset"):
                self.found.sizes[name] = self._split(setting, self.found.data[name], splits)
        self._outline(usable)  # last, since its worker is starting meanwhile
        for name, setting in usable.items():
            self._check_names(name, setting)
            self._check_networks(name, setting)
        return self.found

    @property
    def _width(self) -> int:
        """No more workers than training can use."""
        return len(self.plan.settings) * len(self.plan.study.seeds) * len(self.plan.variants)

    def _at(self, *keys: str) -> AbstractContextManager[None]:
        return self.plan.document.problems.at(self.plan.document.where(keys))

    def _load_data(self) -> None:
        loaded: dict[str, Decoded | None] = {}
        for name, setting in self.plan.settings.items():
            dataset = setting.dataset
            if (key := digest(dataset.entry())) not in loaded:
                loaded[key] = None
                with self.plan.document.problems.at(f"{self.plan.document.where(('dataset',))}: {dataset.name}"):
                    source = self.plan.registry.registration_of(dataset).origin.source
                    loaded[key] = decoded = cache.prepare(dataset, source, self.say)
                    self.found.notes |= dict.fromkeys(f"{dataset.name}: {note}" for note in decoded.notes)
            if data := loaded[key]:
                self.found.data[name] = data

    def _split(self, setting: Setting, data: Decoded, known: dict[str, Sizes]) -> Sizes:
        split, seed = setting.split, self.plan.study.seeds[0]
        key = digest([engine_version(), data.digest, split.model_dump(), setting.validation, seed])
        if not (sizes := known.get(key) or self.store.get("surveys", key, Sizes)):
            # This study is new. If it is also long, its workers can start while the survey goes on.
            if sum(data.counts) * setting.training.epochs * self._width > _MANY_IMAGES:
                self.dispatcher.pool.widen(self._width)
            parts = [draw(data, split, setting.validation, seed, fold) for fold in split.fold_numbers()]
            sizes = self.found.fresh[key] = Sizes(**{part: len(own) for part, own in parts[0]._asdict().items()})
        known[key] = sizes
        return sizes

    def _outline(self, settings: dict[str, Setting]) -> None:
        specs: dict[str, NetworkSpec] = {}
        wanted: dict[str, dict[Variant, str]] = defaultdict(dict)
        for name, setting in settings.items():
            for variant in self.plan.variants:
                spec = NetworkSpec.of(setting, variant.operator, self.found.data[name])
                parts = map(self.keys.component, (setting.architecture, variant.operator))
                key = digest([*parts, setting.pool, spec.shape, spec.classes, self.for_gpu])
                wanted[name][variant] = key
                specs[key] = spec
        outlines = {key: outline for key in specs if (outline := self.store.get("surveys", key, NetworkInfo))}
        waiting = deque(key for key in specs if key not in outlines)
        results = self.dispatcher.results(
            waiting,
            lambda key: self.dispatcher.job(partial(probe, specs[key], for_gpu=self.for_gpu)),
            width=self._width,
            delay=START_SECONDS,
        )
        for key, result in results:
            outlines[key] = NetworkInfo(fault=result.cause) if isinstance(result, JobFailure) else result
            if not (outlines[key].fault or outlines[key].problem):
                self.found.fresh[key] = outlines[key]
        for name in settings:
            self.found.outlines[name] = {variant: outlines[key] for variant, key in wanted[name].items()}

    def _check_names(self, name: str, setting: Setting) -> None:
        classes, training = self.found.data[name].classes, setting.training
        weighted = training.class_weights if isinstance(training.class_weights, dict) else {}
        named = [(("training", "class_weights"), "class", word, classes) for word in weighted]
        if (positive := setting.evaluation.positive_class) is not None:
            named.append((("evaluation", "positive_class"), "class", positive, classes))
        layers = next((outline.layers for outline in self.found.outlines[name].values() if outline.layers), None)
        if training.l2 and layers:
            named.append((("training", "l2"), "layer", training.l2.layer, tuple(layers)))
        for keys, kind, word, known in named:
            with self._at(*keys):
                if word not in known:
                    raise InputError(f"no {kind} {word!r}: {suggestion(word, known)}")

    def _check_networks(self, name: str, setting: Setting) -> None:
        document, outlines = self.plan.document, self.found.outlines[name]
        where = document.where(("pool" if "pool" in document.values else "architecture",))
        if reason := _single_values(outlines):
            document.problems.add(where, f"{setting.architecture.name}: {reason}")
            return
        for variant, outline in outlines.items():
            if outline.problem and outline.about_operator:
                document.problems.add(variant.where, f"{variant.operator.name}: {outline.problem}")
            elif outline.problem:
                document.problems.add(where, f"{setting.architecture.name}: {outline.problem}")
            elif outline.unstackable:
                self.found.notes[f"{setting.architecture.name} trains one trial at a time ({outline.unstackable})"] = (
                    None
                )
            if outline.uncapturable:
                self.found.notes[f"{variant.label} runs without a CUDA graph ({outline.uncapturable})"] = None
        baselines = [variant for variant in outlines if variant.role == "baseline"]
        for variant, outline in outlines.items():
            if variant.role == "candidate" and outline.function:
                same = [baseline.label for baseline in baselines if outlines[baseline].function == outline.function]
                fact = f"{variant.label} is the same function as {' and '.join(same)} in {name}"
                if same and len(same) == len(baselines):
                    document.problems.add(
                        variant.where, f"{fact}, so the comparison cannot differ: change or remove it"
                    )
                elif same:
                    self.found.notes[fact] = None


def _single_values(outlines: dict[Variant, NetworkInfo]) -> str | None:
    """Why no operator can differ from another, if that is because no window holds a choice."""
    swaps = next((outline.swaps for outline in outlines.values() if outline.swaps), None)
    if len(outlines) < 2 or not swaps or any(s.geometry.side(extent) > 1 for s in swaps for extent in s.before[1:]):
        return None
    if any(not (each.operator.windowed or each.operator.name == "identity") for each in outlines):
        return None
    swap = swaps[0]
    cause = f"output_size: {swap.geometry.output_size}" if swap.geometry.output_size else "size: 1"
    return (
        f"{cause} on the {swap.before[1]}×{swap.before[2]} map at {swap.site} makes every window one value, so all"
        " operators are the same function and the comparison cannot differ: use a larger window, or swap other sites"
    )
