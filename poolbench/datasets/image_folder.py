"""The user's own images: class folders, or a folder and a table of labels."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, field_validator

from poolbench.datasets.decoding import ImageFiles
from poolbench.datasets.image_files import MAX_CHANNELS, SUFFIXES, is_image
from poolbench.datasets.label_table import ImageIndex, read_labels
from poolbench.datasets.layout import FolderLayout, Labelled
from poolbench.datasets.listing import visible_names
from poolbench.datasets.masks import find_masks
from poolbench.datasets.pixels import StatedRange, from_unit
from poolbench.datasets.resizing import Resize
from poolbench.datasets.spelling import PARTS, PartName, composed, part_named, some
from poolbench.plugin import Data, Dataset, InputError, Part


class ImageFolder(Dataset):
    """Image files in class folders, with or without train/val/test folders, or listed in a table."""

    name = "image-folder"

    path: Path
    """The folder that holds the images."""
    size: int = Field(default=64, ge=1, le=4096)
    """Images are resized to this height and width."""
    resize: Resize = "stretch"
    """`crop` and `pad` keep the aspect ratio: by taking the central square, or by adding black."""
    channels: int = Field(default=3, ge=1, le=MAX_CHANNELS)
    """1 for grey, 3 for colour. Files of several pages or bands have a channel for each."""
    range: StatedRange | None = None
    """The values that are black and white, as in `[0, 4095]`. By default it is found from all deep images."""
    parts: dict[PartName, str] | None = None
    """The folders of `train`, `validation` and `test`, where their names do not say. Other folders are left out."""
    class_level: int | None = Field(default=None, ge=1)
    """Which level of folders below `path` names the classes, where that is not plain."""
    labels: Path | None = None
    """A table of file names and labels, in place of class folders."""
    validation_labels: Path | None = None
    """Another such table, for the validation set."""
    test_labels: Path | None = None
    """Another such table, for the test set."""
    label_column: str | None = None
    """The table's column of labels, or its one-hot columns with commas between them, where that is not plain."""

    @field_validator("parts", mode="before")
    @classmethod
    def _part_names(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        parts = {part_named(str(key)): folder for key, folder in given.items()}
        if None in parts or "train" not in parts:
            raise ValueError("give the folder of train, and if there are any, those of validation and test")
        return parts

    def sources(self) -> Sequence[Path]:
        return [self.path, *self._tables().values()]

    def load(self) -> Data:
        labelled, notes = self._labelled()
        labelled.sort(key=lambda entry: PARTS.index(entry.part))
        counts = Counter(entry.part for entry in labelled)
        if not counts["train"]:
            raise InputError(f"{self.path} has no training images")
        classes = sorted({entry.label for entry in labelled}, key=lambda name: (name.isdecimal() and int(name), name))
        number = {name: index for index, name in enumerate(classes)}

        files = ImageFiles(f"{self.path}/", [entry.name for entry in labelled])
        preparation, remarks = files.preparation(self.size, self.channels, self.resize, self.range)
        ends, grouped = preparation.pixel_range, any(entry.group for entry in labelled)
        parts, start = {}, 0
        for part, count in counts.items():
            entries, images = labelled[start : start + count], files.decoded(preparation, range(start, start + count))
            parts[part] = Part(
                (from_unit(image, ends) for image in images) if ends else images,
                [number[entry.label] for entry in entries],
                [entry.group for entry in entries] if grouped else None,
            )
            start += count
        columns = dict.fromkeys(column for entry in labelled for column in entry.cells)
        return Data(
            classes,
            parts["train"],
            parts.get("test"),
            parts.get("validation"),
            names=[composed(entry.name) for entry in labelled],
            notes=notes + remarks,
            columns={column: [entry.cells.get(column, "") for entry in labelled] for column in columns},
            pixel_range=ends,
        )

    def _tables(self) -> dict[PartName, Path]:
        tables = zip(PARTS, (self.labels, self.validation_labels, self.test_labels), strict=True)
        return {part: table for part, table in tables if table}

    def _labelled(self) -> tuple[list[Labelled], list[str]]:
        """The images that have a class, and notes on the other files."""
        if not self.path.is_dir():
            raise InputError(f"no folder at {self.path}")
        tables = self._tables()
        if tables and not self.labels:
            raise InputError("validation_labels and test_labels need labels, the table of the training set: add it")
        if tables and (self.parts or self.class_level):
            raise InputError("parts and class_level describe class folders, which labels replaces: remove them")
        files = visible_names(self.path)
        images = list(filter(is_image, files))
        if not images:
            found = f" (it holds {some(files)})" if files else ""
            raise InputError(f"no images under {self.path}{found}; the known kinds are {' '.join(sorted(SUFFIXES))}")
        masks = find_masks(self.path, images)
        if tables:
            labelled, notes = read_labels(tables, ImageIndex(self.path, images, masks), self.label_column)
        else:
            layout = FolderLayout(self.parts, self.class_level)
            labelled, notes = layout.read([name for name in images if name not in masks]), layout.notes
            files = [name for name in files if composed(name.rpartition("/")[0]) not in layout.left_out]
        used = {entry.name for entry in labelled}
        if unused_masks := sorted(masks - used):
            notes.append(f"left out {len(unused_masks):,} segmentation masks, such as {unused_masks[0]}")
        used |= masks | {
            table.relative_to(self.path).as_posix() for table in tables.values() if self.path in table.parents
        }
        if strays := [name for name in files if name not in used]:
            what = f"{len(strays):,} files that are not labelled images, such as" if strays[1:] else "the file"
            notes.append(f"passed over {what} {strays[0]}")
        return labelled, notes
