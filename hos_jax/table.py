"""Trains the rows of one of the paper's tables, or those of the config file's get_rows(), and tabulates their scores.

Running the same command again resumes it. Table 1 on RegDB trains all ten trials. The tables are also written to the
workdir as Markdown, CSV, LaTeX and JSON.
"""

import csv
import sys
from pathlib import Path

from hos_jax.cli import command
from hos_jax.config import check_config
from hos_jax.experiments.custom_rows import load_custom_rows
from hos_jax.experiments.tables import TABLES, select_rows
from ish_jax.io.errors import InputError


def parse_integers(text: str) -> list[int]:
    """Returns the sorted, distinct integers of a comma-separated list."""
    return sorted({int(item) for item in text.split(",")})


def parse_keys(text: str) -> list[str]:
    """Returns the items of a comma-separated list, in which an item with a comma has double quotes."""
    return next(csv.reader([text], skipinitialspace=True))


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, or with those of the process."""
    parser = command.create_parser("table", __doc__)
    command.add_cluster_options(parser)
    parser.add_argument(
        "--table",
        type=str.upper,
        choices=sorted(TABLES),
        help="II and III are figures (default: the config file's get_rows() if it has one, or else 1)",
    )
    parser.add_argument("--rows", type=parse_keys, help="such as 1,stripes,7, or labels of get_rows() (default: all)")
    parser.add_argument("--baseline", metavar="ROW", help="add each row's paired difference from this row")
    parser.add_argument("--trials", type=parse_integers, help="such as 1,2,3 (default: all in RegDB's directory)")
    parser.add_argument("--seeds", type=parse_integers, help="such as 0,1,2 (default: the config's)")
    parser.add_argument("--format", default="markdown", choices=("markdown", "csv", "latex"), help="what is printed")
    parser.add_argument("--workdir", metavar="DIR", help="the parent directory of all runs (default: under runs/)")
    options, config = command.parse_with_config(parser, arguments)
    custom_rows = [] if options.table else load_custom_rows(options.config, config)
    table_name = "custom" if custom_rows else options.table or "1"
    variants = select_rows(custom_rows or TABLES[table_name], options.rows, options.baseline)
    for variant in variants:
        check_config(variant.apply(config))

    from hos_jax.data.dataset import split_config
    from hos_jax.data.layouts.benchmarks import list_regdb_trials
    from hos_jax.experiments import formats
    from hos_jax.experiments.comparison import add_differences
    from hos_jax.experiments.runner import run_row
    from hos_jax.parallel import hosts
    from ish_jax.io.files import resolve_path, write_bytes_atomic, write_json
    from ish_jax.io.text import print_text

    regdb_roots = [Path(part.root).expanduser() for part in split_config(config.data) if part.layout == "regdb"]
    if options.trials and not regdb_roots:
        raise InputError(f"--trials requires data.layout=regdb; got {config.data.layout}. Use --seeds to repeat a run.")
    command.initialize_jax(options)
    available_trials = list_regdb_trials(regdb_roots[0]) if regdb_roots else []
    trials, seeds = options.trials or available_trials or [config.data.trial], options.seeds or [config.seed]
    directory = resolve_path(options.workdir or f"runs/{config.name}-tables")
    summaries = [run_row(variant, config, directory, trials, seeds) for variant in variants]
    if not hosts.is_leader():
        return
    if options.baseline is not None:
        add_differences(summaries, options.baseline, len(trials))
    content = {"trials": trials, "seeds": seeds, "baseline": options.baseline, "rows": summaries}
    write_json(directory / f"table-{table_name}.json", content, private=False)
    for format_name, suffix, text in (
        ("markdown", "md", formats.format_markdown(content)),
        ("csv", "csv", formats.format_csv(content)),
        ("latex", "tex", formats.format_latex(content)),
    ):
        write_bytes_atomic(directory / f"table-{table_name}.{suffix}", text.encode(), private=False)
        if format_name == options.format:
            print_text(text.removesuffix("\n"), sys.stdout)


if __name__ == "__main__":
    command.run(main)
