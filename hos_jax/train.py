"""Trains HOS-Net and scores it on unseen identities.

Running the same command again resumes the run.
"""

from hos_jax.cli import command


def main(arguments: list[str] | None = None) -> None:
    """Runs the command on `arguments`, by default `sys.argv`."""
    parser = command.create_parser("train", __doc__)
    command.add_cluster_options(parser)
    parser.add_argument("--workdir", metavar="RUN", help="the run directory, local or gs:// (default: under runs/)")
    options, config = command.parse_with_config(parser, arguments)
    command.initialize_jax(options)

    from hos_jax.parallel import hosts
    from hos_jax.scoring.results import format_results
    from hos_jax.training.run import fit

    results = fit(config, options.workdir)
    if hosts.is_leader():
        print(
            format_results(results) if results["searches"] else "The model is stored. There is no test split to score."
        )


if __name__ == "__main__":
    command.run(main)
