"""Calibrates the similarity below which hos_jax.search answers "no match", and stores it beside the model."""

from hos_jax.cli import command


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, or with those of the process."""
    parser = command.create_parser("calibrate", __doc__)
    command.add_model_options(parser, required=False)
    parser.add_argument(
        "--data", metavar="PATH", help="labelled people that it was not trained on (default: its validation split)"
    )
    parser.add_argument(
        "--false_accept_rate",
        type=float,
        help="the fraction of queries of absent people that may get a match "
        "(default: 0.01, or the lowest rate that the people support)",
    )
    options = parser.parse_args(arguments)

    import hos_jax

    command.initialize_jax()
    model = hos_jax.load(options.model, options.precision)
    print(hos_jax.calibrate_threshold(model, options.data, options.false_accept_rate, options.flip).format_summary())


if __name__ == "__main__":
    command.run(main)
