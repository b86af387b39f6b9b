"""Brings an image to a given height and width."""

from typing import Literal

import numpy as np
from PIL import Image

from poolbench.datasets.pixels import Array

Resize = Literal["stretch", "crop", "pad"]

_BILINEAR = Image.Resampling.BILINEAR


def resize_picture(image: Image.Image, sides: tuple[int, int], method: Resize) -> Image.Image:
    """`crop` keeps the largest central part that has the right proportions. `pad` keeps all, centred on black."""
    (height, width), scales = sides, (sides[1] / image.width, sides[0] / image.height)
    if method == "crop":
        across, down = (max(round(side / max(scales)), 1) for side in (width, height))
        left, top = (image.width - across) // 2, (image.height - down) // 2
        image = image.crop((left, top, left + across, top + down))
    elif method == "pad":
        across, down = (max(round(side * min(scales)), 1) for side in image.size)
        padded = Image.new(image.mode, (width, height))
        padded.paste(image.resize((across, down), _BILINEAR), ((width - across) // 2, (height - down) // 2))
        return padded
    return image.resize((width, height), _BILINEAR)


def resize_array(pixels: Array, sides: tuple[int, int], method: Resize) -> Array:
    """For H×W×C pixels: uint8, or float32 in 0…1."""
    bands = (Image.fromarray(np.ascontiguousarray(band)) for band in np.moveaxis(pixels, 2, 0))
    return np.dstack([np.asarray(resize_picture(band, sides, method)) for band in bands])
