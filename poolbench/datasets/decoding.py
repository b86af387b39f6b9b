"""Turns image files, however they were saved, into what a viewer shows, at one size."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from poolbench.plugin import InputError

MAX_PIXELS = 100_000_000
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
_AHEAD = 256


def decode(path: Path, size: int, channels: int) -> NDArray[Any]:
    """size×size×channels, upright, with transparency over white."""
    with Image.open(path) as opened:
        if opened.width * opened.height > MAX_PIXELS:
            raise InputError(f"{opened.width}×{opened.height} is over the limit of {MAX_PIXELS:,} pixels")
        opened.draft(None, (2 * size, 2 * size))  # a large JPEG decodes several times faster at a reduced scale
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        pixels, white = np.asarray(image, np.float64), 1 if image.mode == "F" else 65535
        if not ((pixels >= 0) & (pixels <= white)).all():
            raise InputError(f"its pixels are not all within 0…{white}")
        image = Image.fromarray(np.rint(pixels * 255 / white).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB" if channels == 3 else "L").resize((size, size), Image.Resampling.BILINEAR))


def decode_all(paths: Sequence[Path], size: int, channels: int) -> Iterator[NDArray[Any]]:
    """Each image in turn. At the end, every unreadable file is named."""
    problems = []
    with ThreadPoolExecutor() as executor, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        for start in range(0, len(paths), _AHEAD):
            for result in executor.map(partial(_attempt, size=size, channels=channels), paths[start : start + _AHEAD]):
                if isinstance(result, str):
                    problems.append(result)
                else:
                    yield result
    if problems:
        raise InputError(*problems)


def _attempt(path: Path, size: int, channels: int) -> NDArray[Any] | str:
    try:
        return decode(path, size, channels)
    except Exception as error:  # Pillow's decoders raise many kinds
        return f"cannot read the image {path} ({error}): repair or remove it"
