"""Reads and splits the data of a plan's settings, and shows what was found."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from poolbench.datasets import cache
from poolbench.datasets.cache import Decoded
from poolbench.datasets.pixels import Array
from poolbench.datasets.summary import split_notes, summarize
from poolbench.errors import Problems
from poolbench.files import digest
from poolbench.recipe.plan import Plan
from poolbench.recipe.sections import Setting
from poolbench.render.data import SettingData
from poolbench.results.data_summary import DataSummary
from poolbench.training.augment import DRAWS, augment
from poolbench.training.batches import Batches

Summarize = Callable[[Setting, Decoded], DataSummary]

_SAMPLES = 10


@dataclass
class StudyData:
    """By the name of a setting. Holding this keeps the decoded files from being removed."""

    decoded: dict[str, Decoded] = field(default_factory=dict)
    summaries: dict[str, DataSummary] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)


def read_data(plan: Plan, problems: Problems, say: Callable[[str], None]) -> dict[str, Decoded]:
    """By the name of a setting. What is unusable goes to `problems`, and is left out."""
    found, loaded = dict[str, Decoded](), dict[str, Decoded | None]()
    for name, setting in plan.settings.items():
        dataset = setting.dataset
        if (key := digest(dataset.entry())) not in loaded:
            loaded[key] = None
            with problems.at(f"{plan.document.where(('dataset',))}: {dataset.name}"):
                loaded[key] = cache.prepare(dataset, plan.registry.registration_of(dataset).origin.source, say)
        if data := loaded[key]:
            found[name] = data
    return found


def split_data(plan: Plan, decoded: dict[str, Decoded], summary_of: Summarize, problems: Problems) -> StudyData:
    """A split that cannot be drawn goes to `problems`, and has no summary."""
    document, found = plan.document, StudyData(decoded)
    for name, data in decoded.items():
        setting = plan.settings[name]
        with problems.at(document.where(("split" if "split" in document.values else "dataset",))):
            found.summaries[name] = summary = summary_of(setting, data)
            notes = (*data.notes, *split_notes(summary))
            found.notes |= dict.fromkeys(f"{setting.dataset.name}: {note}" for note in notes)
    return found


def look_at_data(plan: Plan, say: Callable[[str], None]) -> StudyData:
    """A plan's data, without building any network."""
    problems = Problems()

    def summary_of(setting: Setting, data: Decoded) -> DataSummary:
        return summarize(data, setting.split, setting.validation, plan.study.expected_seeds[0])

    found = split_data(plan, read_data(plan, problems, say), summary_of, problems)
    problems.stop_if_any()
    return found


def described(plan: Plan, decoded: Mapping[str, Decoded], summaries: Mapping[str, DataSummary]) -> list[SettingData]:
    return [
        SettingData(name, each.dataset.name, decoded[name].classes, summaries[name], each.architecture.input_size)
        for name, each in plan.settings.items()
    ]


def sample_images(plan: Plan, found: StudyData) -> dict[str, dict[str, Array]]:
    """Training images of each class, as the first seed's network gets them before they are normalised."""
    sections, seen = {}, set()
    for name, setting in plan.settings.items():
        data, random = found.decoded[name], np.random.default_rng(0)
        if (look := (data.digest, setting.architecture.input_size, setting.augment)) in seen:
            continue
        seen.add(look)
        batches = Batches(
            setting, data, plan.study.expected_seeds[0], setting.split.fold_numbers()[0], torch.device("cpu")
        )
        train, rows = random.permutation(batches.parts.train), {}
        labels = data.labels()[0][train]
        for label in np.unique(labels):
            pixels = batches.pixels(torch.from_numpy(train[labels == label][:_SAMPLES]))
            draws = torch.from_numpy(random.random((len(pixels), DRAWS), np.float32))
            rows[data.classes[label]] = augment(pixels, draws, setting.augment).permute(0, 2, 3, 1).numpy()
        sections[name] = rows
    return sections
