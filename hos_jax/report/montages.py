"""The figures that show test images: ranked lists, Grad-CAM and hyperedges."""

from collections.abc import Iterator

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from hos_jax.data.table import get_modality_name
from hos_jax.report.data import RANKED_LIST_LENGTH, WORST_EXAMPLE_COUNT, Direction, ReportData
from hos_jax.report.figures import FIGURE_WIDTH, Plot
from ish_jax.retrieval.picture import GREEN, RED

type _Tile = tuple[np.ndarray, str]  # uint8 pixels (H, W, 3), and the caption below them

_HEATMAP_OPACITY = 0.45
_MAX_HYPEREDGES = 8
_LINE_HEIGHT = 0.13  # of a caption, in inches


def plot_worst_queries(run: ReportData, direction: Direction) -> Plot:
    """Draws each of the worst queries, the top of its ranked list and its nearest true match."""
    table, tiles, records = run.dataset.table, [], []
    for example in direction.examples[:WORST_EXAMPLE_COUNT]:
        query = example.query_index
        row = [(_add_border(run.image_cache[query], "white"), f"query\nAP {100 * example.average_precision:.1f}")]
        for column, image in enumerate((*example.ranked_images, example.nearest_match)):
            pixels = _add_border(run.image_cache[image.table_index], GREEN if image.is_match else RED)
            mark = "✓" if image.is_match else "✗"
            heading = f"{mark} {image.similarity:z.2f}" if column < len(example.ranked_images) else "first match"
            row.append((pixels, f"{heading}\nrank {image.rank}"))
            labels = direction.file_names[image.table_index], table.identity[image.table_index]
            records.append((direction.file_names[query], table.identity[query], *labels, *image[1:]))
        tiles.append(row)
    columns = ("query", "query_identity", "image", "identity", "rank", "similarity", "is_match")
    return Plot(_draw_tiles(tiles, RANKED_LIST_LENGTH + 2), columns, list(dict.fromkeys(records)))


def plot_grad_cam(run: ReportData, direction: Direction) -> Plot:
    """Overlays Grad-CAM on example queries (top row) and on their nearest true matches (bottom row)."""
    query_tiles: list[_Tile] = []
    match_tiles: list[_Tile] = []
    records: list[tuple] = []
    for column, example in enumerate(direction.explained_examples):
        query, match = example.query_index, example.nearest_match
        for tiles, index, explanation, caption in (
            (query_tiles, query, direction.query_explanation, f"AP {100 * example.average_precision:.1f}"),
            (match_tiles, match.table_index, direction.match_explanation, f"cos {match.similarity:z.2f}"),
        ):
            modality, heatmap = get_modality_name(run.dataset.table.infrared[index]), explanation.grad_cam[column]
            tiles.append((_overlay_heatmap(run.image_cache[index], heatmap), f"{modality}\n{caption}"))
            records += _iterate_cells(heatmap, column + 1, direction.file_names[index], modality)
    columns = ("pair", "image", "modality", "row", "column", "grad_cam")
    return Plot(_draw_tiles([query_tiles, match_tiles], 8), columns, records)


def plot_hyperedges(run: ReportData) -> Plot | None:
    """Draws the nodes of the first hyperedges of the best example query and of its match. None without HSL."""
    direction = run.directions[0]
    query_incidence, match_incidence = direction.query_explanation.incidence, direction.match_explanation.incidence
    if query_incidence is None or match_incidence is None:
        return None
    example, tiles, records = direction.explained_examples[-1], [], list[tuple]()
    for index, incidence in (
        (example.query_index, query_incidence[-1]),
        (example.nearest_match.table_index, match_incidence[-1]),
    ):
        pixels = run.image_cache[index]
        height, width, edge_count = incidence.shape
        row = [(pixels, f"rank {compute_effective_rank(incidence):.1f}\nof {min(height * width, edge_count)}")]
        for edge in range(min(_MAX_HYPEREDGES, edge_count)):
            is_member = incidence[..., edge] > 0
            colours = matplotlib.colormaps["Greens"](0.1 + 0.7 * is_member, bytes=True)[..., :3]
            enlarged = Image.fromarray(colours).resize(pixels.shape[1::-1], Image.Resampling.NEAREST)
            row.append((np.asarray(enlarged), f"edge {edge + 1}"))
            records += _iterate_cells(is_member, direction.file_names[index], edge + 1)
        tiles.append(row)
    return Plot(_draw_tiles(tiles, 1 + _MAX_HYPEREDGES), ("image", "hyperedge", "row", "column", "is_member"), records)


def compute_effective_rank(incidence: np.ndarray) -> float:
    """Measures the diversity of hyperedges.

    Args:
        incidence: One image's incidence matrix H, shape `[..., M]`.

    Returns:
        The exponential of the entropy of the singular values of `2H - 1`. It is 1 if all hyperedges are equal.
    """
    signs = 2.0 * (incidence.reshape(-1, incidence.shape[-1]) > 0) - 1
    singular_values = np.linalg.svd(signs, compute_uv=False)
    fractions = singular_values[singular_values > 1e-9] / singular_values.sum()
    return float(np.exp(-(fractions * np.log(fractions)).sum()))


def _iterate_cells(grid: np.ndarray, *labels: object) -> Iterator[tuple]:
    return ((*labels, row, column, value) for (row, column), value in np.ndenumerate(grid))


def _add_border(pixels: np.ndarray, colour: str) -> np.ndarray:
    return np.asarray(ImageOps.expand(Image.fromarray(pixels), max(1, pixels.shape[1] // 20), colour))


def _overlay_heatmap(pixels: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Blends `heatmap`, enlarged and scaled to its own maximum, with `pixels`."""
    scaled = (heatmap / (heatmap.max() or 1)).astype(np.float32)
    enlarged = np.asarray(Image.fromarray(scaled).resize(pixels.shape[1::-1], Image.Resampling.BICUBIC))
    colours = matplotlib.colormaps["turbo"](enlarged.clip(0, 1), bytes=True)[..., :3]
    return (_HEATMAP_OPACITY * colours + (1 - _HEATMAP_OPACITY) * pixels).astype(np.uint8)


def _draw_tiles(tiles: list[list[_Tile]], column_count: int) -> Figure:
    """Lays out rows of equally large images, with two lines of caption. A vector file keeps their own resolution."""
    height, width = tiles[0][0][0].shape[:2]
    column_pitch = FIGURE_WIDTH / column_count
    tile_width = 0.94 * column_pitch
    tile_height = tile_width * height / width
    row_pitch = tile_height + 2.4 * _LINE_HEIGHT
    figure = Figure((FIGURE_WIDTH, len(tiles) * row_pitch))
    axes = figure.add_axes((0, 0, 1, 1))
    for row_index, row in enumerate(tiles):
        for column_index, (pixels, caption) in enumerate(row):
            left, top = column_index * column_pitch, row_index * row_pitch
            axes.imshow(pixels, extent=(left, left + tile_width, top + tile_height, top), interpolation="none")
            axes.text(left + tile_width / 2, top + tile_height + 0.03, caption, ha="center", va="top", size=7)
    axes.set(xlim=(0, FIGURE_WIDTH), ylim=(len(tiles) * row_pitch, 0))
    axes.set_axis_off()
    return figure
