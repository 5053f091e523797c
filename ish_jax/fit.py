"""Fit binary codes to your own sets, with or without labels."""

from collections.abc import Sequence
from pathlib import Path

from ish_jax.cli.command import create_parser, report_errors
from ish_jax.commands.inputs import SETS_HELP, hash_sets, initialize_jax
from ish_jax.io.errors import InputError

_SCORE_TITLES = {"unseen_classes": "held-out classes", "seen_classes": "held-out sets of the training classes"}


@report_errors()
def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command with the arguments `argv`, by default those of the process."""
    parser = create_parser("ish_jax.fit", __doc__)
    parser.add_argument("sets", type=Path, help=SETS_HELP)
    parser.add_argument("--out", type=Path, required=True, help="the model file to write")
    parser.add_argument("--bits", type=int, help="the code length (default: selected on held-out classes)")
    parser.add_argument(
        "--unseen_classes", "--unseen-classes", action="store_true", help="no training class will be searched for"
    )
    parser.add_argument("--learner", choices=("auto", "paper"), default="auto", help="default: auto")
    parser.add_argument(
        "--features",
        choices=("dinov2", "gist", "dct"),
        default="dinov2",
        help="for images; gist and dct need no download (default: dinov2)",
    )
    parser.add_argument(
        "--query_sets", "--query-sets", type=Path, help="more labelled sets, which resemble the queries"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overwrite", action="store_true", help="replace --out; its indexes must then be rebuilt")
    options = parser.parse_args(argv)

    initialize_jax()
    from ish_jax import SetHasher, read_sets
    from ish_jax.io.files import check_output_is_not_input

    hasher = SetHasher(options.bits, learner=options.learner, unseen_classes=options.unseen_classes, seed=options.seed)
    output_path = options.out.expanduser()
    check_output_is_not_input(output_path, [options.sets, options.query_sets])
    if output_path.exists() and not options.overwrite:
        raise InputError(f"{output_path} exists, and indexes may depend on it. Pass --overwrite to replace it.")
    training = read_sets(options.sets, options.features, split="train")
    hasher.metadata = {"features": options.features if training.thumbnails else None, "columns": training.columns}
    sets, labels = training.sets, training.get_training_labels() if any(training.labels) else None
    if labels is None and len(sets) == 1 and training.thumbnails:  # One directory of unrelated images.
        sets = list(sets[0][:, None])
    hasher.metadata["training_sets"] = hash_sets(sets)
    if options.query_sets:
        queries = read_sets(options.query_sets, options.features, training.columns, split="train")
        hasher.metadata["training_sets"] += hash_sets(queries.sets)
        hasher.fit(sets, labels, queries.sets, queries.get_training_labels())
    else:
        hasher.fit(sets, labels)
    hasher.save(output_path)
    description = f"of {len(set(labels))} classes" if labels else "without labels"
    print(f"Fitted {hasher.bits} bits on {len(sets)} sets {description}: {output_path}")
    for name, score in hasher.validation_scores.items():
        print(f"mAP of the codes on {_SCORE_TITLES[name] if labels else 'parts of held-out sets'}: {score:.3f}")
    if not hasher.validation_scores:
        print("No held-out score was measured. `python -m ish_jax.evaluate` scores the model on other sets.")


if __name__ == "__main__":
    main()
