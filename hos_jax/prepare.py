"""Converts a dataset of any layout, with its splits, to a TensorFlow Datasets dataset, without TensorFlow."""

from hos_jax.cli import command


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, by default those of the process."""
    parser = command.create_parser("prepare", __doc__)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new TFDS data directory")
    options, config = command.parse_with_config(parser, arguments)

    from hos_jax.data.dataset import open_dataset
    from hos_jax.data.layouts import prepared
    from ish_jax.io.tfds import import_tfds

    import_tfds("hos_jax.prepare")  # Fails before the dataset is read.
    root = prepared.write_prepared_dataset(open_dataset(config.data), options.out)
    print(f"Train from it with --config.data.layout=tfds --config.data.root={root}")


if __name__ == "__main__":
    command.run(main)
