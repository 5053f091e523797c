"""Scores a model on a dataset's test identities, prints the scores and writes results.json beside the model."""

import sys

from hos_jax.cli import command


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, or with those of the process."""
    parser = command.create_parser("evaluate", __doc__)
    command.add_model_options(parser)
    command.add_data_options(parser)
    command.add_cluster_options(parser)
    parser.add_argument("--rerank", choices=("k-reciprocal", "aim"), help="add a table of re-ranked scores")
    parser.add_argument("--out", metavar="FILE", help="the results file (default: RUN/results.json)")
    options = parser.parse_args(arguments)

    from hos_jax.inference.model import load
    from hos_jax.parallel import hosts
    from hos_jax.scoring.evaluation import evaluate
    from hos_jax.scoring.results import RESULTS_FILE, format_results, read_results_history, save_results
    from ish_jax.io.files import resolve_path
    from ish_jax.io.text import print_text

    command.initialize_jax(options)
    model = load(options.model, options.precision)
    results_file = resolve_path(options.out or f"{model.directory}/{RESULTS_FILE}")
    read_results_history(results_file)  # refuses any other existing file, such as an input, before the work starts
    results = evaluate(model, command.get_data_config(options, model.stored.config.data), options.flip, options.rerank)
    if hosts.is_leader():
        print_text(format_results(results), sys.stdout)
        save_results(results_file, results)


if __name__ == "__main__":
    command.run(main)
