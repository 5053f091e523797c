"""Draws search results as one picture."""

from collections.abc import Sequence

from PIL import Image

from hos_jax.search.results import Match, QueryResult
from hos_jax.search.sightings import Sighting
from ish_jax.io.errors import InputError
from ish_jax.io.images import ImageSource
from ish_jax.io.manifest import DISTRACTOR_IDENTITY
from ish_jax.retrieval.picture import GREEN as GREEN
from ish_jax.retrieval.picture import RED as RED
from ish_jax.retrieval.picture import Tile, draw_ranked_rows


def ranked_picture(answers: Sequence[QueryResult], mark_people: bool = False) -> Image.Image:
    """Draws a row for each result: the query, then its matches, or "no match" and its best rejected candidates.

    Args:
        answers: From a gallery's `search`. A tracklet is shown by its middle frame.
        mark_people: Whether to frame an entry in green if it has the query's identity, and in red if not.

    Returns:
        An RGB image.

    Raises:
        InputError: If it would have more than 5,000 tiles, or `mark_people` is set and an identity is unknown.
    """
    rows = []
    for result in answers:
        row: list[Tile | str] = [_create_tile(result.thumbnail, "query", result.query, result.sighting)]
        if not result.matches:
            row.append("no match")
        for match in result.matches or result.rejected:
            heading = f"{match.distance} bits" if match.similarity is None else f"{match.similarity:.3f}"
            if result.matches:
                tile = _create_tile(match.thumbnail, heading, match.name, match.sighting)
            else:
                tile = _create_tile(match.thumbnail, f"{heading} rejected", match.name, None)
            row.append(tile._replace(is_correct=_has_same_identity(result, match)) if mark_people else tile)
        rows.append(row)
    return draw_ranked_rows(rows)


def _create_tile(image: ImageSource, heading: str, name: str, sighting: Sighting | None) -> Tile:
    if sighting is None:
        return Tile(image, heading, name)
    position = f"#{sighting.frame}" if sighting.time is None else f"{sighting.time:.1f} s"
    return Tile(image, f"{heading}, {position}", sighting.track)


def _has_same_identity(result: QueryResult, match: Match) -> bool:
    if result.identity is None or match.identity is None:
        raise InputError("mark_people needs each image's identity, from a manifest or from its directory's name.")
    # The directory of a crop is named after its track, so every true match would be marked as wrong.
    if match.sighting and match.identity == match.sighting.track:
        raise InputError("mark_people needs an identity column in the manifest of cropped footage.")
    return match.identity == result.identity != DISTRACTOR_IDENTITY
