"""Score a model on your own labelled queries and database."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from ish_jax.cli.command import create_parser, report_errors
from ish_jax.commands.inputs import SETS_HELP, add_shortlist_option, initialize_jax, read_input
from ish_jax.io.text import format_table, print_text

_RANKING_TITLES = {
    "hamming": "Hamming distance (--shortlist=0)",
    "codes_only": "Re-ranked without embeddings (index --codes_only)",
    "reranked": "Re-ranked by embeddings (the default)",
}


@report_errors()
def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command with the arguments `argv`, by default those of the process."""
    parser = create_parser("ish_jax.evaluate", __doc__)
    parser.add_argument("queries", type=Path, help=SETS_HELP)
    parser.add_argument("database", type=Path, nargs="?", help="the same (default: each query searches the others)")
    parser.add_argument("--model", type=Path, required=True, help="a file written by ish_jax.fit")
    add_shortlist_option(parser)
    parser.add_argument("--format", choices=("table", "json"), default="table", help="default: table")
    options = parser.parse_args(argv)

    initialize_jax()
    import numpy as np

    from ish_jax import SetHasher
    from ish_jax.data.validation import check_integer, encode_labels
    from ish_jax.evaluation.rankings import score_rankings

    hasher, shortlist = SetHasher.load(options.model), check_integer(options.shortlist, "--shortlist", 0)
    queries = read_input(hasher, options.queries, "query", "test")
    database = read_input(hasher, options.database or options.queries, "database", "test")
    _, (query_classes, database_classes) = encode_labels(
        queries=(queries.collection.get_training_labels(), len(queries.ids)),
        database=(database.collection.get_training_labels(), len(database.ids)),
    )
    index_by_location = {database.root / set_id: index for index, set_id in enumerate(database.ids)}
    own_indices = np.array([index_by_location.get(queries.root / set_id, -1) for set_id in queries.ids])
    scores = score_rankings(
        queries.encoding, database.encoding, query_classes, database_classes, own_indices, shortlist
    )
    query_count = scores["hamming"].query_count
    counts = {
        "query_count": query_count,
        "unmatched_query_count": len(queries.ids) - query_count,
        "database_count": len(database.ids),
        "class_count": len(np.unique(database_classes)),
        "training_query_count": queries.training_set_count,
    }
    if options.format == "json":
        print(
            json.dumps({name: {"mAP": mAP, "top1": top1} for name, (mAP, top1, _) in scores.items()} | counts, indent=1)
        )
        return
    rows = [(_RANKING_TITLES[name], mAP, top1) for name, (mAP, top1, _) in scores.items()]
    print_text(format_table(rows, (f"Ranking, {hasher.bits} bits", "mAP", "top-1")), sys.stdout)
    print("{} queries scored, {} without a match left out, {} database sets of {} classes.".format(*counts.values()))
    if queries.training_set_count:
        print(f"{queries.training_set_count} of the queries are training sets, so these are not held-out scores.")


if __name__ == "__main__":
    main()
