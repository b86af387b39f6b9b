"""`poolbench.load_model`."""

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from poolbench.datasets.decoding import Preparation
from poolbench.datasets.pixels import EIGHT_BITS
from poolbench.datasets.resizing import Resize
from poolbench.errors import InputError, StorageError
from poolbench.files import digest
from poolbench.inference.choice import choose_setting, choose_trial
from poolbench.inference.model import TrainedModel
from poolbench.inference.retraining import train_again
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.network.random_streams import CPU, RandomState
from poolbench.recipe.document import read
from poolbench.recipe.plan import Plan, Trial, Variant, checked_plan
from poolbench.render.progress import Progress
from poolbench.results.data_summary import DataSummary
from poolbench.results.metrics import METRICS
from poolbench.results.report import Report, SettingRecord, TrialRecord, load_report
from poolbench.results.store import Store
from poolbench.study.data import look_at_data
from poolbench.study.machine import code_versions
from poolbench.study.options import as_path
from poolbench.study.origins import plan_of
from poolbench.study.run import DEFAULT_STORE
from poolbench.training.trial_state import training_dtype
from poolbench.training.weights import NORMALIZATION, load_archive, read_archive


def load_model(
    report: Report | str | Path,
    operator: str | None = None,
    *,
    store: str | Path = DEFAULT_STORE,
    setting: str | None = None,
    recipe: str | Path | Mapping[str, Any] | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> TrainedModel:
    """The network of an operator's best seed by validation data, on the CPU and in evaluation mode.

    `operator` is a label in the report, by default the leaderboard's first. If the trial's weights were not kept, it
    is trained again on `device`, once. Give `recipe` if it has moved, or if it held objects of an earlier session.
    """
    if not isinstance(operator, str | None):
        raise InputError(f"operator is a {type(operator).__name__}: give its label, as the leaderboard shows it")
    progress, near = Progress(quiet), None
    if not isinstance(report, Report):
        path = as_path(report, "report").expanduser()
        report, near = load_report(path), path if path.is_dir() else path.parent
    opened = Store(as_path(store, "store"), progress.say)
    about = choose_setting(report, setting)
    record, how = choose_trial(report, about, operator)
    plan = plan_of(report, opened, near) if recipe is None else checked_plan(read(recipe))
    source = _ModelSource(report, plan, about, record, opened, progress)
    fold = "" if record.fold is None else f", fold {record.fold}"
    progress.say(f"Using {record.label}, seed {record.seed}{fold}: {how}")
    return source.kept() or source.trained_again(str(device))


class _ModelSource:
    """One of a report's trials, with the code and data that it was trained with."""

    def __init__(
        self, report: Report, plan: Plan, about: SettingRecord, record: TrialRecord, store: Store, progress: Progress
    ) -> None:
        self._about, self._record, self._store, self._progress = about, record, store, progress
        setting = plan.settings.get(about.name)
        if setting is None or not _agrees(_without_dataset(about.config), plan.written(setting)):
            raise InputError(f"the recipe is not the report's: it has no setting that is the same as {about.name!r}")
        self._trial = Trial(about.name, setting, _variant(plan, record), record.seed, record.fold)
        self._plan = replace(plan, settings={about.name: setting})
        used, now = code_versions(plan, [setting.architecture, self._trial.variant.operator]), code_versions(plan)
        if changed := [name for name in used if report.environment.plugins.get(name, now[name]) != now[name]]:
            raise InputError(f"{changed[0]} has changed since the report was made: restore it, or run the study again")
        self._summary = about.data_summary or self._checked_data()
        identity = record.model_dump(include={"label", "params", "seed", "fold", "learning_rate", "history"})
        self._key = digest(["trained again", about.config, about.data, identity, used])

    def kept(self) -> TrainedModel | None:
        """From the study's weights, or from those of an earlier call. Damaged ones count as missing."""
        for key in ([Path(self._record.weights).stem] if self._record.weights else []) + [self._key]:
            try:
                return self._model(read_archive(self._store.weights(key).read_bytes()))
            except InputError:  # the file is whole, so training again would end in the same refusal
                raise
            except (OSError, ValueError, EOFError, LookupError, zipfile.BadZipFile):
                continue
        return None

    def trained_again(self, device: str) -> TrainedModel:
        self._progress.say(f"Its weights are not in the store {self._store.folder}, so that one trial is trained again")
        self._checked_data()
        outcome, archive = train_again(self._plan, self._trial, device, self._progress)
        now, before = (METRICS["accuracy"].show(each.metrics["accuracy"]) for each in (outcome, self._record))
        self._progress.say(
            f"Its test accuracy is {now}%" + ("" if now == before else f"; in the study it was {before}%")
        )
        with suppress(StorageError):  # a read-only store still gives a model
            self._store.require_writable()
            self._store.put_weights(self._key, archive)
        return self._model(read_archive(archive))

    def _checked_data(self) -> DataSummary:
        found, known = look_at_data(self._plan, self._progress.say), self._about.data_summary
        summary = found.summaries[self._about.name]
        groups = [each.groups and each.groups.digest for each in (summary, known or summary)]
        if found.decoded[self._about.name].digest != self._about.data or groups[0] != groups[1]:
            raise InputError("the data has changed since the report was made: restore it, or run the study again")
        return summary

    def _model(self, archive: Mapping[str, Tensor]) -> TrainedModel:
        setting, summary, classes = self._trial.setting, self._summary, self._about.classes
        (height, width, channels), size = summary.shape, setting.architecture.input_size
        shape = channels, size or height, size or width
        spec = NetworkSpec(setting.architecture, setting.pool, self._trial.variant.operator, shape, len(classes))
        callers_state, dtype = RandomState.now(), training_dtype(setting.training)
        try:
            network = assemble(spec, self._trial.seed)
        finally:
            callers_state.restore()
        network.move(CPU, dtype)
        load_archive(network, spec, archive)
        for name, site in network.sites().items():  # outside a study, a random operator uses torch's own stream
            site.operator = network.module_at(name)
        usual = torch.tensor([0.5, 0.5] if setting.normalize == "symmetric" else [0.0, 1.0])
        normalization = archive[NORMALIZATION] if setting.normalize == "channel" else usual
        options = self._about.config["dataset"]
        ends = summary.pixel_range if summary.deep or summary.pixel_range != EIGHT_BITS else None
        resize: Resize = options["resize"] if options.get("resize") in ("crop", "pad") else "stretch"
        preparation = Preparation((height, width), channels, resize, ends, bool(options.get("range")))
        return TrainedModel(network.model, classes, preparation, size, normalization.to(dtype))


def _without_dataset(config: Mapping[str, Any]) -> dict[str, Any]:
    """The data is known by its content, wherever it lies."""
    return {key: value for key, value in config.items() if key != "dataset"}


def _agrees(recorded: Any, written: Any) -> bool:
    """An older report lacks the keys that have been added since."""
    if isinstance(recorded, dict) and isinstance(written, dict):
        return all(_agrees(value, written[key]) for key, value in recorded.items() if key in written)
    return bool(recorded == written)


def _variant(plan: Plan, record: TrialRecord) -> Variant:
    """The recipe's variant that is closest to the trial's, with the numbers that tuning or the window gave it."""

    def changes(variant: Variant) -> dict[str, Any]:
        written = plan.written(variant.operator)
        return {key: value for key, value in record.params.items() if key in written and written[key] != value}

    named = [variant for variant in plan.variants if variant.operator.name == record.operator]
    fitting = [each for each in named if all(type(value) in (int, float) for value in changes(each).values())]
    if not fitting:
        raise InputError(f"the recipe is not the report's: it has no operator {record.label}")
    variant = min(fitting, key=lambda each: (each.label != record.label, len(changes(each))))
    operator = variant.operator.model_copy(update=changes(variant))
    return replace(variant, operator=operator, learning_rate=record.learning_rate)
