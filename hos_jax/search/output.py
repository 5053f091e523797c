"""Prints search results as a table, CSV or JSON."""

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from hos_jax.search.results import Match, QueryResult
from hos_jax.search.sightings import Sighting
from ish_jax.io.text import format_table, print_text, write_csv

_REJECTION_COLUMNS = ("rejected_name", "rejected_similarity", "threshold", "miss_rate")
_FOOTAGE_TABLE_COLUMNS = ("track", "modality", "similarity", "video", "time", "track_times", "frame", "box")


def print_results(results: Sequence[QueryResult], output_format: str, with_distance: bool = False) -> None:
    """Prints the matches of each query, or its best rejected candidates.

    Args:
        results: From a gallery's `search`.
        output_format: "table", "csv" or "json".
        with_distance: Whether to print Hamming distances.
    """
    columns = ["name", "modality", "similarity", "distance"] if with_distance else ["name", "modality", "similarity"]
    matches = [match for result in results for match in result.matches or result.rejected]
    if any(match.sighting for match in matches):
        columns += Sighting._fields
    if output_format == "json":
        print(json.dumps([_create_record(result, columns) for result in results], indent=1))
        return
    if output_format == "table":
        if all(match.sighting and match.similarity is not None for match in matches) and matches:
            columns, results = list(_FOOTAGE_TABLE_COLUMNS), _shorten_query_names(results)
        rows = [row for result in results for row in _iterate_table_rows(result, columns)]
        print_text(format_table(rows, ["query", "rank", *columns]), sys.stdout)
        return
    headers = ["query", "rank", *columns]
    if any(result.thresholds for result in results):
        headers += _REJECTION_COLUMNS
    rows = [row for result in results for row in _iterate_csv_rows(result, columns)]
    write_csv(sys.stdout, [headers, *(row + [None] * (len(headers) - len(row)) for row in rows)])


def _round_value(value: Any) -> Any:
    return round(value, 5) if isinstance(value, float) else value


def _shorten_query_names(results: Sequence[QueryResult]) -> Sequence[QueryResult]:
    """Returns `results` with each query named by its track, unless two would get the same name."""
    names = [result.sighting.track if result.sighting else result.query for result in results]
    if len(set(names)) < len(names):
        return results
    return [result._replace(query=name) for result, name in zip(results, names, strict=True)]


def _get_cells(match: Match, columns: list[str]) -> list[Any]:
    cells, sighting = match._asdict(), match.sighting
    if sighting:
        cells |= sighting._asdict()
        cells["box"] = f"{sighting.frame_left},{sighting.frame_top},{sighting.frame_width},{sighting.frame_height}"
        if sighting.start_time is not None:
            cells["track_times"] = f"{sighting.start_time:.1f}-{sighting.end_time:.1f}"
    return [_round_value(cells.get(column)) for column in columns]


def _create_record(result: QueryResult, columns: list[str]) -> dict[str, Any]:
    def describe(matches: list[Match]) -> list[dict[str, Any]]:
        return [dict(zip(columns, _get_cells(match, columns), strict=True)) for match in matches]

    record: dict[str, Any] = {"query": result.query, "matches": describe(result.matches)}
    if result.sighting:
        record["sighting"] = result.sighting._asdict()
    if result.thresholds:
        record["rejected"] = describe(result.rejected)
        record["thresholds"] = {
            modality: {"similarity": _round_value(threshold.similarity), "miss_rate": threshold.miss_rate}
            for modality, threshold in result.thresholds.items()
        }
    return record


def _iterate_match_rows(result: QueryResult, columns: list[str]) -> Iterator[list[Any]]:
    for _, matches in itertools.groupby(result.matches, lambda match: match.modality):
        for rank, match in enumerate(matches, 1):
            yield [result.query, rank, *_get_cells(match, columns)]


def _iterate_table_rows(result: QueryResult, columns: list[str]) -> Iterator[list[Any]]:
    yield from _iterate_match_rows(result, columns)
    empty_cells = [None] * (len(columns) - 1)
    if not result.matches and not result.rejected:
        yield [result.query, None, "no match", *empty_cells]
    for match in result.rejected:
        threshold = result.thresholds[match.modality]
        message = f"no match (threshold {threshold.similarity:.3f}, miss rate {threshold.format_miss_rate()})"
        yield [result.query, None, message, *empty_cells]
        yield [result.query, "rejected", *_get_cells(match, columns)]


def _iterate_csv_rows(result: QueryResult, columns: list[str]) -> Iterator[list[Any]]:
    yield from _iterate_match_rows(result, columns)
    if not result.matches and not result.rejected:
        yield [result.query]
    for match in result.rejected:
        rejection = (match.name, match.similarity, *result.thresholds[match.modality])
        yield [result.query, None, *[None] * len(columns), *map(_round_value, rejection)]
