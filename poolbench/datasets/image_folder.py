"""The user's own images: class folders, or a folder and a CSV of labels."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from poolbench.datasets.decoding import SUFFIXES, decode_all
from poolbench.datasets.label_table import Labelled, read_labels
from poolbench.datasets.listing import visible_files
from poolbench.plugin import Data, Dataset, InputError, Part

_PARTS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class ImageFolder(Dataset):
    """Image files in class folders, with or without train/val/test folders, or listed in a CSV."""

    name = "image-folder"

    path: Path
    """The folder that holds the images."""
    size: int = Field(default=64, ge=1, le=4096)
    """Images are resized to this height and width."""
    channels: Literal[1, 3] = 3
    """1 for grey, 3 for colour."""
    labels: Path | None = None
    """A CSV of file names and labels, in place of class folders."""
    label_column: str | None = None
    """The CSV's column of labels, where that is not plain."""

    def sources(self) -> Sequence[Path]:
        return [self.path, *([self.labels] if self.labels else [])]

    def load(self) -> Data:
        if not self.path.is_dir():
            raise InputError(f"no folder at {self.path}")
        files = [file for file in visible_files(self.path) if file != self.labels]
        images = [file for file in files if file.suffix.lower() in SUFFIXES]
        if not images:
            raise InputError(f"no images under {self.path}; the known kinds are {' '.join(sorted(SUFFIXES))}")
        if self.labels:
            labelled = read_labels(self.labels, images, self.path, self.label_column)
        else:
            labelled = self._by_folder(images)
        members = self._by_part(labelled)
        classes = sorted({entry.label for entry in labelled}, key=lambda name: (name.isdigit() and int(name), name))
        number = {name: index for index, name in enumerate(classes)}
        parts = {
            part: Part(
                decode_all([entry.path for entry in entries], self.size, self.channels),
                [number[entry.label] for entry in entries],
            )
            for part, entries in members.items()
        }
        used = [entry.path for part in ("train", "validation", "test") for entry in members.get(part, [])]
        strays = sorted(set(files) - set(used))
        notes = (
            [f"passed over {len(strays)} files that are not labelled images, such as {strays[0].name}"]
            if strays
            else []
        )
        names = [str(path.relative_to(self.path)) for path in used]
        return Data(classes, parts["train"], parts.get("test"), parts.get("validation"), names, notes)

    def _by_folder(self, images: list[Path]) -> list[Labelled]:
        places = [(image, image.relative_to(self.path).parts[:-1]) for image in images]
        tops = {folders[0] for _, folders in places if folders}
        split = any(len(folders) > 1 and _PARTS.get(folders[0].lower()) == "train" for _, folders in places)
        if split and (others := sorted(top for top in tops if top.lower() not in _PARTS)):
            raise InputError(f"{self.path / others[0]} lies beside the train folder but is not val or test: move it")
        labelled = [
            Labelled(image, folders[split], folders[0] if split else "")
            for image, folders in places
            if len(folders) > split
        ]
        classes = {entry.label for entry in labelled}
        if len(classes) < 2 or all(name.lower() in _PARTS for name in classes):
            raise InputError(f"{self.path} needs a folder for each of at least 2 classes, or labels: with a CSV")
        return labelled

    def _by_part(self, labelled: list[Labelled]) -> dict[str, list[Labelled]]:
        members = defaultdict(list)
        for entry in labelled:
            folder = entry.path.relative_to(self.path).parts[0].lower() if self.labels else ""
            if entry.part and entry.part.lower() not in _PARTS:
                raise InputError(f"{entry.path.name} has the split {entry.part}: use train, val or test")
            members[_PARTS.get(entry.part.lower() or folder, "train")].append(entry)
        if "train" not in members:
            raise InputError(f"{self.path} has no training images")
        return members
