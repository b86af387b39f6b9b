"""Tells segmentation masks from the images that they outline."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from poolbench.datasets.image_files import read_header, read_picture, read_raster
from poolbench.datasets.spelling import stem, words

_MASK = r"(?:masks?|segs?|segmentations?|superpixels|gt|ground[-_ ]?truths?|labels?|annotations?|anno|trimaps?)"
_MARKED_NAME = re.compile(rf"(?i)(.+?)[-_. ]+{_MASK}(?:[-_. ]*\d+)?|{_MASK}[-_. ]+(.+)")
_MARKED_FOLDER = re.compile(rf"(.* )?{_MASK}( .*)?")
_IMAGE_MARK = re.compile(r"(?i)[-_. ]+(image|img)$|^(image|img)[-_. ]+")
_IMAGE_FOLDER = re.compile(r"(?i)images?|imgs?")
_SAMPLE = 5


def find_masks(root: Path, images: Sequence[str]) -> set[str]:
    """The files that are named or filed as masks, and have an image of the same name.

    Names alone decide when that image lies beside the mask. Elsewhere the pixels must agree, since `mask` may be a
    class, as it is in sets of faces.
    """
    by_folder = defaultdict(list)
    for name in images:
        by_folder[name.rpartition("/")[0]].append(name)
    suspects: dict[str, dict[str, str]] = defaultdict(dict)
    """For each folder, its possible masks with the stems of their images."""
    for folder, names in by_folder.items():
        filed = _is_mask_folder(folder)
        for name in names:
            marked = _MARKED_NAME.fullmatch(stem(name))
            if marked or filed:
                suspects[folder][name] = _plain((marked[1] or marked[2]) if marked else stem(name))
    if not suspects:
        return set()
    homes = defaultdict(set)
    for folder, names in by_folder.items():
        for name in names:
            if name not in suspects.get(folder, ()):
                homes[_plain(stem(name))].add(folder)
    masks = set()
    for folder, stems in suspects.items():
        paired = [name for name, image in stems.items() if image in homes]
        beside = [name for name in paired if any(_is_beside(folder, home) for home in homes[stems[name]])]
        masks.update(beside)
        if len(beside) < len(paired) and all(_has_few_values(root / name) for name in paired[:_SAMPLE]):
            masks.update(paired)
    return masks


def _plain(name: str) -> str:
    return _IMAGE_MARK.sub("", name).casefold()


def _is_mask_folder(folder: str) -> bool:
    return any(_MARKED_FOLDER.fullmatch(" ".join(words(name))) for name in folder.split("/"))


def _is_beside(masks: str, images: str) -> bool:
    """Whether the folders are one, or differ only as `a/masks` does from `a` and from `a/images`."""
    outer = [name for name in masks.split("/") if not re.fullmatch(_MASK, name.casefold())]
    return masks == images or outer == [name for name in images.split("/") if not _IMAGE_FOLDER.fullmatch(name)]


def _has_few_values(path: Path) -> bool:
    """Whether a few values fill nearly all of the image, which allows for the fringes that JPEG adds to a mask."""
    try:
        header = read_header(str(path))
        raster = header.deep or header.bands
        values = read_raster(str(path), header).values if raster else np.asarray(read_picture(str(path), 256, 1))
    except Exception:  # it is reported when it is decoded as an image
        return False
    counts = np.sort(np.unique(values, return_counts=True)[1])
    return bool(counts[-8:].sum() >= 0.9 * counts.sum())
