"""Turns a set of image files, however they were saved, into arrays of one shape and scale."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError

from poolbench.datasets.image_files import Header, TooLarge, read_header, read_picture, read_raster
from poolbench.datasets.pixels import EIGHT_BITS, Array, PixelRange, bit_depth_range, find_range, range_text, to_unit
from poolbench.datasets.resizing import Resize, resize_array, resize_picture
from poolbench.datasets.spelling import some
from poolbench.errors import InputError

Result = TypeVar("Result")

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
"""The weights with which Pillow turns colour into grey."""
_AHEAD = 256
_AHEAD_VALUES = 2**26
"""At most `_AHEAD` images are decoded ahead of their use, and fewer if they would hold more values than this."""
_WORTH_THREADS = 128 * 128
"""For images with fewer pixels, threads spend longer waiting for one another than decoding."""
_QUICK_PIXELS = 10_000_000
"""How much is still checked for damage once an image is over a limit, which has to be said at once."""


@dataclass(frozen=True)
class Preparation:
    """How a file becomes an image of the dataset."""

    sides: tuple[int, int]
    """The height and width."""
    channels: int
    resize: Resize = "stretch"
    pixel_range: PixelRange | None = None
    """The values that are black and white in deep files."""
    range_is_stated: bool = False
    """The user gave the range, so it holds for 8-bit files as well."""

    def decode(self, path: str, header: Header) -> Array:
        """H×W×C: uint8 without a pixel range, and float32 in 0…1 with one."""
        if self.channels not in ([header.bands] if header.bands else [1, 3]):
            found = f"{header.bands} pages or bands" if header.bands else "one picture"
            raise InputError(f"{found}, where the dataset has {self.channels} channels")
        if header.deep and not self.pixel_range:
            raise InputError("more than 8 bits, where the dataset has 8")
        ends = self.pixel_range if self.pixel_range and (header.deep or self.range_is_stated) else EIGHT_BITS
        if not (header.deep or header.bands):
            picture = read_picture(path, max(self.sides), self.channels)
            if not self.pixel_range:
                return np.atleast_3d(np.asarray(resize_picture(picture, self.sides, self.resize)))
            return resize_array(to_unit(np.atleast_3d(np.asarray(picture)), ends), self.sides, self.resize)
        raster = read_raster(path, header)
        pixels = to_unit(raster.values, ends)
        if raster.inverted:
            pixels = 1 - pixels
        if raster.opacity is not None:
            pixels = (pixels * raster.opacity + 1 - raster.opacity).astype(np.float32)
        if pixels.shape[2] == 3 and self.channels == 1:
            pixels = pixels @ _LUMA
        pixels = np.broadcast_to(resize_array(pixels, self.sides, self.resize), (*self.sides, self.channels))
        return pixels if self.pixel_range else np.rint(pixels * 255).astype(np.uint8)


class ImageFiles:
    """Files whose headers have been read. Those that cannot be read are reported together, in one message a cause."""

    def __init__(self, root: str, names: Sequence[str]) -> None:
        self._root, self._names = root, names
        self._failures: dict[str, list[int]] = defaultdict(list)
        self._headers: dict[int, Header] = {}
        self._too_large = False
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            for index in range(len(names)):
                try:
                    self._headers[index] = read_header(self._path(index))
                except Exception as error:  # decoders raise many kinds
                    self._fail(index, error)
        if self._failures:
            self._look_for_damage()

    def preparation(
        self, size: int, channels: int, resize: Resize, stated: PixelRange | None
    ) -> tuple[Preparation, list[str]]:
        """The one way to prepare all the files, and notes on it."""
        notes, bands = [], self._bands()
        if bands and channels not in (bands, 3):
            raise InputError(f"the files have {bands} pages or bands, which are their channels: set channels: {bands}")
        if not bands and channels not in (1, 3):
            raise InputError(
                f"channels is {channels}, but the files are plain pictures: use 1 for grey or 3 for colour"
            )
        if bands:
            notes.append(f"the {bands} pages or bands of each file are its channels")
        if animated := [self._names[index] for index, header in self._headers.items() if header.animated]:
            notes.append(f"only the first frame of an animation is read: {some(animated)}")
        if stated and len({header.deep for header in self._headers.values()}) > 1:
            shallow = [self._names[index] for index, header in self._headers.items() if not header.deep]
            raise InputError(
                f"one range cannot fit both deep files and 8-bit ones ({some(shallow)}): remove those, or range"
            )
        found, remarks = (stated, []) if stated else self._pixel_range()
        return Preparation((size, size), bands or channels, resize, found, bool(stated)), notes + remarks

    def decoded(self, preparation: Preparation, indices: range) -> Iterator[Array]:
        """Each image in turn. Damaged files are reported after the last of all files."""
        yield from self._each(preparation.decode, indices, math.prod(preparation.sides) * preparation.channels)
        if indices.stop == len(self._names):
            self._stop_if_any_failed()

    def _bands(self) -> int:
        counts = Counter(header.bands for header in self._headers.values())
        if len({bands or 3 for bands in counts}) > 1:
            usual = counts.most_common(1)[0][0]
            others = [self._names[index] for index, header in self._headers.items() if header.bands != usual]
            raise InputError(
                f"pages and bands are read as channels, but most files have {usual or 'one picture'} and"
                f" {some(others)} another number: give all files the same pages, or remove those"
            )
        return max(counts)

    def _pixel_range(self) -> tuple[PixelRange | None, list[str]]:
        """Found before resizing, which would blend outliers into their neighbours."""
        deep = [index for index, header in self._headers.items() if header.deep]
        if not deep:
            return None, []
        most = max(each.width * each.height * max(each.bands, 3) for each in self._headers.values())

        def images() -> Iterator[Array]:
            yield from self._each(lambda path, header: read_raster(path, header).values, deep, most)
            if self._failures:
                self._look_for_damage()

        found, notes = find_range(images())
        if shallow := len(self._names) - len(deep):
            # Stretching only the deep files' contrast would let a network tell the two kinds apart.
            found = bit_depth_range(found[1]) if found[0] >= 0 else found
            notes.append(
                f"{shallow:,} files have 8 bits and are scaled from 0…255; {len(deep):,}, such as"
                f" {self._names[deep[0]]}, are deeper and are scaled from {range_text(found)}"
            )
        return found, notes

    def _look_for_damage(self) -> None:
        """Report the files that failed, along with any others that fail when they are decoded."""
        indices = list(self._headers)
        if self._too_large:
            sizes = accumulate(max(each.width * each.height, _WORTH_THREADS) for each in self._headers.values())
            indices = indices[: sum(total <= _QUICK_PIXELS for total in sizes)]

        def attempt(path: str, header: Header) -> None:
            read_raster(path, header) if header.deep or header.bands else read_picture(path, 1, 1)

        list(self._each(attempt, indices, 1))
        self._stop_if_any_failed()

    def _each(self, read: Callable[[str, Header], Result], indices: Sequence[int], values: int) -> Iterator[Result]:
        """What `read` gives for each file for which it does not fail. One result holds up to `values` numbers."""

        def attempt(index: int) -> Result | Exception:
            try:
                return read(self._path(index), self._headers[index])
            except Exception as error:
                return error

        ahead = min(max(_AHEAD_VALUES // values, 1), _AHEAD)
        with ThreadPoolExecutor() as executor:
            for start in range(0, len(indices), ahead):
                batch = indices[start : start + ahead]
                large = any(self._headers[each].width * self._headers[each].height >= _WORTH_THREADS for each in batch)
                with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                    results = list(executor.map(attempt, batch) if large else map(attempt, batch))
                for index, result in zip(batch, results, strict=True):
                    if isinstance(result, Exception):
                        self._fail(index, result)
                    else:
                        yield result

    def _path(self, index: int) -> str:
        return self._root + self._names[index]

    def _fail(self, index: int, error: Exception) -> None:
        if isinstance(error, InputError):
            cause = str(error)
        elif isinstance(error, UnidentifiedImageError):
            cause = "empty, or not an image"
        else:
            cause = getattr(error, "strerror", None) or "damaged or cut off"
        self._too_large |= isinstance(error, TooLarge)
        self._headers.pop(index, None)
        self._failures[cause].append(index)

    def _stop_if_any_failed(self) -> None:
        messages = []
        for cause, indices in sorted(self._failures.items(), key=lambda failure: min(failure[1])):
            names = some([self._names[index] for index in sorted(indices)], 10)
            messages.append(f"cannot read {names} ({cause}): replace or remove {'them' if indices[1:] else 'it'}")
        if messages:
            raise InputError(*messages)
