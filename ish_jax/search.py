"""Find the indexed sets nearest to each query set."""

import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ish_jax.cli.command import create_parser, report_errors
from ish_jax.commands.inputs import SETS_HELP, add_shortlist_option, choose_id_prefixes, initialize_jax, read_inputs
from ish_jax.io.errors import InputError
from ish_jax.io.text import format_table, print_text, write_csv

if TYPE_CHECKING:
    from ish_jax import RankedMatches
    from ish_jax.commands.pictures import QueryResult


def _print_results(results: Sequence["QueryResult"], output_format: str) -> None:
    """Prints `results` as a "table", "csv" or "json". The similarity is present only after a re-rank."""
    fields = ["id", "distance"] + ([] if results[0].matches.similarities is None else ["similarity"])
    records = []
    for query_id, _, (ids, distances, similarities) in results:
        columns = [ids, distances.tolist()] + (
            [] if similarities is None else [similarities.astype(float).round(5).tolist()]
        )
        records.append((query_id, list(zip(*columns, strict=True))))
    if output_format == "json":
        objects = [
            {"query": query_id, "matches": [dict(zip(fields, match, strict=True)) for match in matches]}
            for query_id, matches in records
        ]
        print(json.dumps(objects, indent=1))
        return
    headers, rows = ["query", "rank", *fields], list[Sequence[object]]()
    for query_id, matches in records:
        rows += [(query_id, rank, *match) for rank, match in enumerate(matches, 1)]
        if not matches:
            rows.append((query_id, None, "no match" if output_format == "table" else None, None))
    if output_format == "csv":
        write_csv(sys.stdout, [headers, *rows])
    else:
        print_text(format_table(rows, headers), sys.stdout)


def _drop_matches(matches: "RankedMatches", dropped_ids: set[str]) -> "RankedMatches":
    ids, distances, similarities = matches
    kept = [rank for rank, set_id in enumerate(ids) if set_id not in dropped_ids]
    return type(matches)(
        [ids[rank] for rank in kept], distances[kept], None if similarities is None else similarities[kept]
    )


@report_errors()
def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command with the arguments `argv`, by default those of the process."""
    parser = create_parser("ish_jax.search", __doc__)
    parser.add_argument("queries", type=Path, nargs="+", help=SETS_HELP)
    parser.add_argument("--model", type=Path, required=True, help="the model that the index was built with")
    parser.add_argument("--index", type=Path, required=True, help="a file written by ish_jax.index")
    limit_group = parser.add_mutually_exclusive_group()
    limit_group.add_argument("--top", type=int, default=10, help="results for each query (default: 10)")
    limit_group.add_argument("--radius", type=int, help="instead, every set within this Hamming distance")
    parser.add_argument("--format", choices=("table", "csv", "json"), default="table", help="default: table")
    add_shortlist_option(parser)
    parser.add_argument("--picture", type=Path, help="also draw the results in this .png or .jpg file")
    parser.add_argument("--overwrite", action="store_true", help="replace --picture if it exists")
    options = parser.parse_args(argv)
    if options.picture and options.picture.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        parser.error("--picture must end in .png or .jpg")

    initialize_jax()
    from ish_jax import RankedMatches, SetHasher, SetIndex
    from ish_jax.commands.pictures import QueryResult, check_replaceable, is_thumbnail_replaced, write_picture

    if options.picture and options.picture.expanduser().exists():
        if not options.overwrite:
            raise InputError(f"{options.picture} exists. Pass --overwrite to replace it.")
        check_replaceable(options.picture.expanduser())

    index = SetIndex.load(options.index, SetHasher.load(options.model))
    inputs = read_inputs(index.hasher, options.queries, "query")
    prefixes, results = choose_id_prefixes(inputs), list[QueryResult]()
    for item in inputs:
        if options.radius is None:
            rankings = index.search_encoding(item.encoding, options.top, options.shortlist)
        else:
            rankings = [
                RankedMatches(*matches, None)
                for matches in index.code_index.within(item.encoding.codes, options.radius)
            ]
        query_ids = [prefixes[item.root] + query_id for query_id in item.ids]
        results += map(QueryResult, query_ids, item.collection.thumbnails or itertools.repeat(None), rankings)
    thumbnails, index_path = index.code_index.thumbnails, options.index.expanduser()
    matched_ids = {str(set_id) for result in results for set_id in result.matches.ids} & thumbnails.keys()
    replaced_ids = {set_id for set_id in matched_ids if is_thumbnail_replaced(thumbnails[set_id], index_path)}
    if replaced_ids:
        results = [result._replace(matches=_drop_matches(result.matches, replaced_ids)) for result in results]
    if options.picture:
        write_picture(options.picture, results, thumbnails, index_path)
    _print_results(results, options.format)
    if replaced_ids:
        raise InputError(
            f"Left out sets whose images changed after indexing: {', '.join(sorted(replaced_ids))}. "
            "Update them with ish_jax.index --replace."
        )


if __name__ == "__main__":
    main()
