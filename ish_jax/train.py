"""Run one of the paper's protocols: train, score beside the baselines, and write a table and plots."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from ish_jax.cli.command import create_parser, report_errors
from ish_jax.commands.inputs import initialize_jax
from ish_jax.config import BUNDLED, load_config
from ish_jax.io.errors import InputError


@report_errors()
def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command with the arguments `argv`, by default those of the process."""
    parser = create_parser("ish_jax.train", __doc__)
    parser.epilog = "Set any field as in --config.data.source=DIR, --config.seeds=1 or --config.bits='(24,48)'."
    parser.add_argument("--config", required=True, help=f"a file or one of {', '.join(BUNDLED)}; may end in :VARIANT")
    parser.add_argument("--workdir", type=Path, help="the output directory (default: a new one under runs/)")
    options, overrides = parser.parse_known_args(argv)
    config = load_config(options.config, overrides)

    initialize_jax()
    import jax

    from ish_jax.evaluation.experiment import run_experiment
    from ish_jax.evaluation.report import OUTPUT_FILES, format_results, write_report

    workdir = (options.workdir or Path("runs", f"ish-{datetime.now():%Y%m%d-%H%M%S}")).expanduser()
    if any((workdir / name).exists() for name in OUTPUT_FILES):
        raise InputError(f"{workdir} already holds a run. Pass another --workdir.")
    print(f"Kernels run in float32 on {jax.local_device_count()} x {jax.local_devices()[0].device_kind}.\n")
    results = run_experiment(config)
    print(format_results(results, config))
    write_report(results, config, workdir)
    print(f"\nWrote {', '.join(OUTPUT_FILES)} to {workdir}")


if __name__ == "__main__":
    main()
