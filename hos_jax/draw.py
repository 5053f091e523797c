"""Renders synthetic identities that are not in the demo's dataset, as <modality>/<identity>/<frame>.jpg."""

from hos_jax.cli import command


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, by default those of the process."""
    parser = command.create_parser("draw", __doc__)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new directory")
    parser.add_argument("--people", type=int, default=50, help="the number of identities (default: 50)")
    parser.add_argument("--frames", type=int, default=4, help="images per identity and modality (default: 4)")
    parser.add_argument("--first", type=int, default=1000, help="the first identity's number (default: 1000)")
    options = parser.parse_args(arguments)

    from hos_jax.data.synthetic import draw_people

    draw_people(options.out, options.people, options.frames, options.first)
    print(f"Drew {options.people} synthetic people in {options.out}.")


if __name__ == "__main__":
    command.run(main)
