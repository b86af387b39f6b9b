"""Counts the classes, groups and leaks of a split."""

import numpy as np

from poolbench.datasets.cache import Decoded
from poolbench.datasets.groups import Grouping
from poolbench.datasets.pixels import EIGHT_BITS, from_unit
from poolbench.datasets.splits import Parts, Split, draw
from poolbench.files import digest
from poolbench.results.data_summary import DataSummary, GroupSummary


def summarize(data: Decoded, split: Split, validation: float, seed: int) -> DataSummary:
    """Describe the first fold. All are drawn, so that one that cannot be is known before training."""
    parts, *_ = (draw(data, split, validation, seed, fold) for fold in split.fold_numbers())
    labels, grouping, ends = data.labels()[0], data.grouping(split.group), data.pixel_range or EIGHT_BITS
    images = data.images()
    low, high = from_unit(np.array([images.min(), images.max()]) / data.white, ends)
    return DataSummary(
        counts={
            name: np.bincount(labels[part], minlength=len(data.classes)).tolist()
            for name, part in parts._asdict().items()
        },
        groups=_groups(grouping, parts) if grouping else None,
        subfolders=_subfolders(data) if split.group == "auto" and not grouping else 0,
        shape=data.shape,
        deep=data.deep,
        pixel_range=ends,
        extremes=(float(f"{low:.6g}"), float(f"{high:.6g}")),
    )


def _groups(grouping: Grouping, parts: Parts) -> GroupSummary:
    train, validation, test = (grouping.numbers[part] for part in parts)
    leaks = {
        "validation": validation[np.isin(validation, train)],
        "test": test[np.isin(test, np.concatenate([train, validation]))],
    }
    return GroupSummary(
        source=grouping.source,
        digest=digest(grouping.numbers.tolist()),
        total=len(np.unique(grouping.numbers)),
        counts={name: len(np.unique(grouping.numbers[part])) for name, part in parts._asdict().items()},
        leaked_groups={name: len(np.unique(leaked)) for name, leaked in leaks.items() if len(leaked)},
        leaked_images={name: len(leaked) for name, leaked in leaks.items() if len(leaked)},
    )


def _subfolders(data: Decoded) -> int:
    names = data.metadata().names
    folders = len({name.rpartition("/")[0] for name in names})
    return folders if 2 * len(data.classes) * np.count_nonzero(data.counts) < folders < len(names) else 0


def split_notes(summary: DataSummary) -> list[str]:
    """What a report says of the groups."""
    if not (groups := summary.groups):
        hint = f"the images lie in {summary.subfolders:,} folders; if each is one subject, set split.group: folder"
        return [hint] if summary.subfolders else []
    return [
        f"images are grouped by {groups.source} ({groups.total:,} groups), and no drawn split divides a group",
        *(
            f"the dataset's own split leaks: {count:,} of the {groups.counts[part]:,} groups in its {part} set, with"
            f" {groups.leaked_images[part]:,} of its {summary.sizes[part]:,} images, are in an earlier part too, which"
            " inflates the scores; split: random or k-fold keeps them apart"
            for part, count in groups.leaked_groups.items()
        ),
    ]
