"""Draws ranked lists of images as one picture."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ish_jax.io.errors import InputError
from ish_jax.io.images import ImageSource, decode_images

MAX_TILES = 5000
GREEN, RED = "#1a9850", "#d73027"
_BORDER, _GAP, _CAPTION_HEIGHT = 3, 10, 32


class Tile(NamedTuple):
    """One image of a ranked list.

    Attributes:
        image: The image. If it is None or unreadable, the tile shows "no image".
        heading: The first line of the caption, such as a similarity.
        name: The second line. Only the end of a long name or path is drawn.
        is_correct: Selects a green or a red border. None selects a neutral one.
    """

    image: ImageSource | None
    heading: str
    name: str
    is_correct: bool | None = None


def draw_ranked_rows(rows: Sequence[Sequence[Tile | str]], tile_height: int = 160, tile_width: int = 80) -> Image.Image:
    """Draws a row of tiles for each query.

    Args:
        rows: Each row is the query, then its results. A string, such as "no match", is drawn in place of a tile.
        tile_height: The height in pixels that each image is resized to.
        tile_width: The width in pixels.

    Returns:
        An RGB image.

    Raises:
        InputError: If the picture would have more than `MAX_TILES` tiles.
    """
    column_count = max([2, *map(len, rows)])
    if len(rows) * column_count > MAX_TILES:
        raise InputError(f"A picture holds at most {MAX_TILES:,} images. Use fewer queries, or a lower --top.")
    x_step, y_step = tile_width + _GAP, tile_height + _CAPTION_HEIGHT + _GAP
    picture = Image.new("RGB", (column_count * x_step + 3 * _GAP, len(rows) * y_step + _GAP), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(11)
    sources = [tile.image for row in rows for tile in row if isinstance(tile, Tile) and tile.image is not None]
    decoded = decode_images(sources, tile_height, tile_width)

    def draw_tile(tile: Tile, left: int, top: int, neutral_color: str) -> None:
        border_color = {True: GREEN, False: RED, None: neutral_color}[tile.is_correct]
        right, bottom = left + tile_width - 1, top + tile_height - 1
        draw.rectangle((left - _BORDER, top - _BORDER, right + _BORDER, bottom + _BORDER), border_color)
        pixels = None if tile.image is None else next(decoded)
        if isinstance(pixels, np.ndarray):
            picture.paste(Image.fromarray(pixels), (left, top))
        else:
            draw.text((left + 4, top + 4), "no image", "black", font)
        name = ascii("/".join(tile.name.split(os.sep)[-2:]))[1:-1][-40:]  # The default font has only ASCII glyphs.
        while len(name) > 3 and font.getlength(name) > tile_width:
            name = "..." + name[4:]
        draw.text((left, top + tile_height + 5), f"{tile.heading}\n{name}", "black", font, spacing=2)

    for row_index, row in enumerate(rows):
        top = _GAP + row_index * y_step
        for column_index, tile in enumerate(row):
            left = 3 * _GAP + column_index * x_step if column_index else _GAP
            if isinstance(tile, str):
                draw.text((left, top + tile_height // 2), tile, "black", font)
            else:
                draw_tile(tile, left, top, "#ddd" if column_index else "white")
    return picture
