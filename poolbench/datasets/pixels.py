"""The one range of values that a set of deep images is scaled by."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator

from poolbench.errors import InputError

Array = NDArray[Any]
PixelRange = tuple[float, float]
"""The values that are black and white."""

EIGHT_BITS: PixelRange = (0, 255)

_RARE = 0.01
"""The share of pixels, or of images, that may be outliers."""
_FAR = 4
"""A rare value is an outlier if it lies this many times the usual range outside that range."""
_NO_DATA = 100
"""At this distance a value is an outlier however common it is: it marks missing data, as -9999 does among 0…1."""


def _rising(ends: PixelRange) -> PixelRange:
    if ends[0] >= ends[1]:
        raise ValueError("give the value that is black and then a greater one that is white, as in [0, 4095]")
    return ends


StatedRange = Annotated[PixelRange, AfterValidator(_rising)]


def range_text(ends: PixelRange) -> str:
    return "…".join(re.sub(r"^-0$", "0", f"{end:.7g}") for end in ends)


def to_unit(pixels: Array, ends: PixelRange) -> NDArray[np.float32]:
    """Pixels in 0…1. Values beyond the range become black or white."""
    low, high = ends
    return ((np.clip(pixels.astype(np.float64), low, high) - low) / (high - low)).astype(np.float32)


def from_unit(pixels: Array, ends: PixelRange) -> NDArray[np.float64]:
    low, high = ends
    return low + pixels.astype(np.float64) * (high - low)


def bit_depth_range(greatest: float) -> PixelRange:
    """0…1023 for 10-bit values, and so on."""
    return 0, 2 ** max(int(np.ceil(greatest)).bit_length(), 1) - 1


def find_range(images: Iterable[Array]) -> tuple[PixelRange, list[str]]:
    """From the least to the greatest value of all images, with a note if outliers had to be left out.

    Without that exception, one hot pixel of 65,535 would squeeze a set of 10-bit images into its darkest 2%.
    """
    rows = np.array([_extremes(image) for image in images])
    pixels = rows[:, 0].sum()
    # The low end is negated, so that one rule serves both ends.
    ends = [_End(rows[:, 1:4], pixels), _End(rows[:, 4:7], pixels)]
    usual = ends[0].usual + ends[1].usual
    whole = -ends[0].extreme, ends[1].extreme
    if whole[0] == whole[1]:
        raise InputError(f"every pixel of every image is {whole[0]:g}: check how the images were saved")
    found = (-ends[0].without_outliers(usual), ends[1].without_outliers(usual)) if usual > 0 else whole
    # Values that fill most of 0…1 or 0…255 are on that scale already, as new images will be.
    for white in (1, 255):
        if found[0] >= 0 and found[1] <= white and found[1] - found[0] > white / 2 and found == whole:
            return (0, white), []
    if found == whole:
        return found, []
    return found, [
        f"pixels run over {range_text(whole)}, but those outside {range_text(found)} lie far from all others and are"
        " clipped; set dataset.range to choose another range"
    ]


def _extremes(image: Array) -> list[float]:
    """The number of pixels; then for each end its value, how many pixels have it, and the next value inward."""
    values = image.astype(np.float64).ravel()
    row = [float(values.size)]
    for signed in (-values, values):
        extreme = signed.max()
        inner = signed[signed < extreme]
        row += [extreme, values.size - inner.size, inner.max(initial=-np.inf)]
    return row


class _End:
    """The upper end of a set's values."""

    def __init__(self, rows: Array, pixels: float) -> None:
        greatest, counts, next_greatest = rows.T
        self.extreme = float(greatest.max())
        at_extreme = greatest == self.extreme
        self._is_rare = counts[at_extreme].sum() <= _RARE * pixels
        # The extreme itself may be in every image, as a dead sensor cell is.
        self._others = np.sort(np.where(at_extreme, next_greatest, greatest))
        self.usual = float(self._others[-1 - int(_RARE * len(rows))])

    def without_outliers(self, usual_range: float) -> float:
        if self.extreme <= self.usual + usual_range * (_FAR if self._is_rare else _NO_DATA):
            return self.extreme
        return float(self._others[self._others <= self.usual + usual_range * _FAR].max())
