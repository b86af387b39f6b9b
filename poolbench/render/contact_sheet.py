"""Draws rows of images, each beside the name of its class."""

import io
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.font_manager import findfont
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from poolbench.render.blocks import printable

Rows = Mapping[str, NDArray[Any]]
"""For each class, N×H×W×C images in 0…1."""

_GAP = 4
_HEADING = 32
_NAME_WIDTH = 170
_NAME_LETTERS = 18
_SMALLEST_TILE = 64
_LARGEST_TILE = 256
_MANY_CLASSES = 100
"""Beyond this number, tiles have the smallest size."""


def contact_sheet(sections: Mapping[str, Rows]) -> bytes:
    """A PNG with a titled section for each item."""
    drawn = [_section(title, rows) for title, rows in sections.items()]
    sheet = Image.new("RGB", (max(each.width for each in drawn), sum(each.height for each in drawn)), "white")
    for index, section in enumerate(drawn):
        sheet.paste(section, (0, sum(each.height for each in drawn[:index])))
    sheet.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _section(title: str, rows: Rows) -> Image.Image:
    height, width = next(iter(rows.values())).shape[1:3]
    longest, largest = max(height, width), _LARGEST_TILE if len(rows) <= _MANY_CLASSES else _SMALLEST_TILE
    # Small images are enlarged by a whole factor, so that each pixel stays a square.
    zoom = largest / longest if longest > largest else -(-_SMALLEST_TILE // longest)
    tile = max(round(width * zoom), 1), max(round(height * zoom), 1)
    across, down = tile[0] + _GAP, tile[1] + _GAP
    size = _NAME_WIDTH + across * max(map(len, rows.values())), _HEADING + down * len(rows)
    section, font = Image.new("RGB", size, "white"), ImageFont.truetype(findfont("DejaVu Sans"), 14)
    pen = ImageDraw.Draw(section)
    pen.text((2 * _GAP, _HEADING / 2), printable(title), "black", font, "lm")
    for row, (name, images) in enumerate(rows.items()):
        top = _HEADING + row * down
        lines = textwrap.fill(printable(name), _NAME_LETTERS, max_lines=3, placeholder="…")
        pen.multiline_text((2 * _GAP, top + tile[1] / 2), lines, "black", font, "lm")
        for column, image in enumerate(images):
            method = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BILINEAR
            section.paste(_picture(image).resize(tile, method), (_NAME_WIDTH + column * across, top))
    return section


def _picture(image: NDArray[Any]) -> Image.Image:
    """One channel is grey. Of several, the first three are red, green and blue."""
    if image.shape[2] == 2:
        image = np.dstack([image, np.zeros(image.shape[:2])])
    pixels = np.rint(image.clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if image.shape[2] == 1 else pixels[..., :3])
