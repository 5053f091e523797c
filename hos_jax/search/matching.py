"""Turns a ranking of index entries into a query's matches."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hos_jax.data.table import get_modality_name
from hos_jax.search.items import (
    Item,
    get_identity,
    get_thumbnail,
)
from hos_jax.search.results import Match
from hos_jax.search.store import Entry
from hos_jax.search.thresholds import Threshold


class Candidate(NamedTuple):
    """An entry's id in the store, and its scores as in `Match`."""

    entry_id: int
    similarity: float | None
    distance: int | None


def extend_ranking(ranking: list[Candidate], rank: Callable[[int], Iterable[list[Candidate]]]) -> Iterator[Candidate]:
    """Yields `ranking`, then further candidates from `rank(count)`, in case some entries have to be skipped."""
    yielded_ids: set[int] = set()
    while ranking:
        yield from ranking
        yielded_ids.update(candidate.entry_id for candidate in ranking)
        (longer_ranking,) = rank(4 * len(yielded_ids))
        ranking = [candidate for candidate in longer_ranking if candidate.entry_id not in yielded_ids]


def select_matches(
    query: Item,
    candidates: Iterable[Candidate],
    read_entry: Callable[[int], Entry | None],
    top: int,
    threshold: Threshold | None,
) -> tuple[list[Match], list[Match]]:
    """Returns the first `top` current entries that reach `threshold`, and the first one that does not, if reached."""
    matches: list[Match] = []
    for entry_id, similarity, distance in candidates:
        entry = read_entry(entry_id)
        if entry is None or (entry.sighting and entry.name == query.name):  # footage does not match itself
            continue
        modality = get_modality_name(entry.infrared)
        match = Match(
            entry.name, modality, similarity, distance, get_thumbnail(entry), get_identity(entry), entry.sighting
        )
        if threshold is not None and similarity is not None and similarity < threshold.similarity:
            return matches, [match]
        matches.append(match)
        if len(matches) == top:
            break
    return matches, []
