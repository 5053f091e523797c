"""What a gallery's methods return."""

from typing import NamedTuple

from hos_jax.search.sightings import Sighting
from hos_jax.search.thresholds import Threshold
from ish_jax.io.images import ImageSource


class Match(NamedTuple):
    """An entry that a search found.

    Attributes:
        name: Its path, or its name in the index.
        modality: "visible" or "infrared".
        similarity: The cosine of its embedding and the query's; None if only codes were compared.
        distance: The Hamming distance between a tracklet's code and the query's; None for images.
        thumbnail: The image, or a tracklet's middle frame; "" if it was added from memory.
        identity: From its manifest, or else the name of its directory; None if it has neither.
        sighting: Its track, video, time and box, if it is cropped footage.
    """

    name: str
    modality: str
    similarity: float | None
    distance: int | None
    thumbnail: ImageSource
    identity: str | None
    sighting: Sighting | None = None


class QueryResult(NamedTuple):
    """The result of one query.

    Attributes:
        query: Its path or name.
        modality: "visible" or "infrared".
        matches: The ranked entries of the other modality, then those of the query's. Empty means "no match".
        thumbnail: The image, or a tracklet's middle frame.
        identity: As in `Match`.
        rejected: If there is no match, the best candidate of each modality.
        thresholds: The threshold that was applied to each modality of the gallery, if any.
        sighting: As in `Match`.
    """

    query: str
    modality: str
    matches: list[Match]
    thumbnail: ImageSource
    identity: str | None
    rejected: list[Match]
    thresholds: dict[str, Threshold]
    sighting: Sighting | None = None


class AddResult(NamedTuple):
    """The numbers of added and of unchanged entries, and a "path: cause" line for each file that was left out."""

    added: int
    unchanged: int
    unreadable: list[str]
