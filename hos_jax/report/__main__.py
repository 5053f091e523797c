"""Writes a self-contained HTML report of a run, and each figure as PDF and SVG with its data as CSV.

Pass --model twice to compare two runs side by side.
"""

import os
import sys

from hos_jax.cli import command
from ish_jax.io.errors import InputError


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, or with those of the process."""
    parser = command.create_parser("report", __doc__)
    command.add_model_options(parser, repeated=True)
    command.add_data_options(parser)
    parser.add_argument(
        "--out",
        metavar="FILE.html",
        help="the figures go to the directory FILE-figures (default: report.html in the last run's directory)",
    )
    options = parser.parse_args(arguments)

    from hos_jax.data.combination import split_roots
    from hos_jax.inference.model import load
    from hos_jax.report.page import create_report
    from ish_jax.io.files import check_output_is_not_input, write_bytes_atomic
    from ish_jax.io.text import escape_control_characters, print_text

    command.initialize_jax()
    models = [load(run, options.precision) for run in options.model]
    data = command.get_data_config(options, models[0].stored.config.data)
    output_path = options.out or f"{models[-1].directory}/report.html"
    if not os.path.realpath(os.path.expanduser(output_path)).lower().endswith((".html", ".htm")):
        raise InputError(f"--out must name an .html file, and not a link to another file; got {output_path}.")
    inputs = [*options.model, *split_roots(data.root), data.official_galleries]
    check_output_is_not_input(output_path, inputs)
    report = create_report(models, data, options.flip, with_files=True)
    figure_directory = f"{os.path.splitext(output_path)[0]}-figures"
    contents = {output_path: report.html.encode()}
    contents |= {f"{figure_directory}/{name}": content for name, content in report.files.items()}
    for path in contents:
        check_output_is_not_input(path, inputs)
    for path, content in contents.items():
        write_bytes_atomic(path, content)
    message = f"Wrote {output_path} and {figure_directory}. They show test images: share them as you would the dataset."
    print_text(escape_control_characters(message), sys.stdout)


if __name__ == "__main__":
    command.run(main)
