"""Brings an image to a square of a given size."""

from typing import Literal

import numpy as np
from PIL import Image

from poolbench.datasets.pixels import Array

Resize = Literal["stretch", "crop", "pad"]


def resize_picture(image: Image.Image, size: int, method: Resize) -> Image.Image:
    """`crop` keeps the largest central square. `pad` keeps the whole image, centred on black."""
    width, height = image.size
    if method == "crop":
        side = min(width, height)
        left, top = (width - side) // 2, (height - side) // 2
        image = image.crop((left, top, left + side, top + side))
    elif method == "pad":
        width, height = (max(round(side * size / max(image.size)), 1) for side in image.size)
        square = Image.new(image.mode, (size, size))
        square.paste(
            image.resize((width, height), Image.Resampling.BILINEAR), ((size - width) // 2, (size - height) // 2)
        )
        return square
    return image.resize((size, size), Image.Resampling.BILINEAR)


def resize_array(pixels: Array, size: int, method: Resize) -> Array:
    """H×W×C → size×size×C, for uint8, or for float32 in 0…1."""
    bands = (Image.fromarray(np.ascontiguousarray(band)) for band in np.moveaxis(pixels, 2, 0))
    return np.dstack([np.asarray(resize_picture(band, size, method)) for band in bands])
