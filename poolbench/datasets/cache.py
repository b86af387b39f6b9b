"""Every dataset is decoded once into a file that all workers map, so they share one copy in memory."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from poolbench import leases
from poolbench.datasets.contents import write_images
from poolbench.datasets.groups import Grouping, GroupRule, Metadata, Numbers, find_groups, join_copies
from poolbench.datasets.listing import file_states
from poolbench.datasets.pixels import Array, PixelRange
from poolbench.datasets.spelling import composed
from poolbench.errors import InputError, StorageError, describe
from poolbench.files import cache_home, digest, remove_stale_drafts, write_text, writing
from poolbench.plugin import Data, Dataset

_groupings: dict[str, Grouping | None] = {}


class Decoded(BaseModel, frozen=True):
    """A decoded dataset. Its images lie in the order train, validation, test.

    No run removes its files while the object that `prepare` or `decode` returned exists.
    """

    digest: str
    """Of the pixels, labels, class names and parts."""
    shape: tuple[int, int, int]
    """H×W×C."""
    classes: tuple[str, ...]
    counts: tuple[int, int, int]
    notes: tuple[str, ...]
    deep: bool = False
    """The images are stored as float32 in 0…1, not as uint8."""
    pixel_range: PixelRange | None = None
    """The original values that became black and white. None if all the data had 8 bits."""
    metadata_digest: str = ""
    """Of the images' names and columns, which `digest` leaves out."""

    @property
    def folder(self) -> Path:
        return _home() / self.digest

    @property
    def white(self) -> int:
        """What `images()` is divided by to lie in 0…1."""
        return 1 if self.deep else 255

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.deep else np.uint8)

    @property
    def _metadata_file(self) -> Path:
        return self.folder / f"{self.metadata_digest}.json"

    def is_present(self) -> bool:
        images, size = self.folder / "images", sum(self.counts) * np.prod(self.shape) * self._dtype.itemsize
        whole = images.is_file() and images.stat().st_size == size
        return bool(whole) and (self.folder / "labels.npy").is_file() and self._metadata_file.is_file()

    def images(self) -> Array:
        """Read-only: Linux refuses a writable private mapping that is larger than memory."""
        return np.memmap(self.folder / "images", self._dtype, "r", shape=(sum(self.counts), *self.shape))

    def labels(self) -> tuple[Numbers, Numbers]:
        """Each image's class, and the position of the first image with the same pixels."""
        labels, twins = np.load(self.folder / "labels.npy")
        return labels, twins

    def metadata(self) -> Metadata:
        return Metadata.model_validate_json(self._metadata_file.read_bytes()) if self.metadata_digest else Metadata()

    def grouping(self, rule: GroupRule) -> Grouping | None:
        """The groups under a split's `group`, or None if every image stands alone."""
        key = json.dumps([self.digest, self.metadata_digest, rule])
        if key not in _groupings:
            (labels, twins), images = self.labels(), self.images()
            found = find_groups(rule, self.metadata(), labels)
            _groupings[key] = found and join_copies(found, twins, lambda index: np.ptp(images[index]) == 0)
        return _groupings[key]

    def groups(self, rule: GroupRule) -> Numbers | None:
        """Each image's group number, from 0, or None if every image stands alone."""
        grouping = self.grouping(rule)
        return grouping.numbers if grouping else None

    def grouped_digest(self, rule: GroupRule) -> str:
        """A digest of all in the data that decides a trial: `digest`, and which images belong together."""
        groups = self.groups(rule)
        return self.digest if groups is None else digest([self.digest, groups.tolist()])


class _Slot(BaseModel):
    """What a dataset with certain parameters decoded to while its files looked a certain way."""

    stamp: str
    decoded: Decoded


def _home() -> Path:
    return cache_home() / "decoded"


def prepare(dataset: Dataset, source: str, say: Callable[[str], None] = lambda message: None) -> Decoded:
    """Decode a dataset, unless that was done since its files and its code (`source`) last changed."""
    roots = dataset.sources()
    path = _home() / f"{digest([dataset.entry(), roots])}.json"
    stamp = None if roots is None else digest([source, [file_states(root) for root in roots]])
    with leases.exclusively(_home()), suppress(OSError, ValidationError):
        slot = _Slot.model_validate_json(path.read_bytes())
        if slot.stamp == stamp and slot.decoded.is_present():
            leases.lease(slot.decoded.folder, slot.decoded)
            return slot.decoded
    say(f"Reading {dataset.name}")
    try:
        decoded = decode(dataset.load())
    except (InputError, StorageError):
        raise
    except Exception as error:
        raise InputError(f"loading failed with {describe(error)}") from error
    with leases.exclusively(_home()):
        write_text(path, _Slot(stamp=stamp or "", decoded=decoded).model_dump_json())
        _remove_unused()
    return decoded


def decode(data: Data) -> Decoded:
    """Check a dataset's content and write it to the cache."""
    with _draft() as draft:
        contents = write_images(data, draft / "images")
        metadata = contents.metadata.model_dump_json()
        decoded = Decoded(
            digest=contents.digest,
            shape=contents.shape,
            classes=tuple(map(composed, data.classes)),
            counts=contents.counts,
            notes=tuple(contents.notes),
            deep=contents.deep,
            pixel_range=contents.pixel_range,
            metadata_digest=digest(metadata),
        )
        with writing(decoded.folder):
            np.save(draft / "labels.npy", np.stack([contents.labels, contents.twins]))
            (draft / decoded._metadata_file.name).write_text(metadata, encoding="utf-8")
            with leases.exclusively(_home()):
                decoded.folder.mkdir(mode=0o700, exist_ok=True)
                for file in list(draft.iterdir()):
                    # A file that is already there has the same content, and another run may have it mapped.
                    target = decoded.folder / file.name
                    if not target.is_file() or target.stat().st_size != file.stat().st_size:
                        file.replace(target)
                leases.lease(decoded.folder, decoded)
        return decoded


@contextmanager
def _draft() -> Iterator[Path]:
    with writing(_home()):
        _home().mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".", suffix=".tmp", dir=_home()))
    remove_stale_drafts(_home())
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove_unused() -> None:
    """Remove the data that no dataset decodes to any longer, unless a live run still uses it."""
    slots = "".join(slot.read_text(encoding="utf-8") for slot in _home().glob("*.json"))
    for folder in _home().glob("[0-9a-f]" * 32):
        if folder.name not in slots and not leases.is_leased(folder):
            shutil.rmtree(folder, ignore_errors=True)
