"""The options and the startup that the commands of hos_jax share. Importing this module does not import JAX."""

import argparse
import dataclasses
import logging
import os
from collections.abc import Callable

from hos_jax.cli.allocator import restart_with_huge_pages
from hos_jax.config import LAYOUTS, Config, DataConfig, check_config
from hos_jax.config.loading import BUNDLED, load_config
from ish_jax.cli import command as shared

_MIN_CACHED_COMPILE_SECONDS = 0.2


def create_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Returns the parser of `python -m hos_jax.<name>`."""
    return shared.create_parser(f"hos_jax.{name}", description)


def parse_with_config(
    parser: argparse.ArgumentParser, arguments: list[str] | None
) -> tuple[argparse.Namespace, Config]:
    """Adds `--config` to `parser` and parses the command line.

    Args:
        parser: A parser that has all of the command's other options.
        arguments: The command-line arguments, or None for `sys.argv`.

    Returns:
        The options, and the validated config with the `--config.field=value` overrides applied.
    """
    parser.epilog = "Set any field as in --config.data.root=DIR, --config.data.trial=2 or --config.max_steps=10."
    parser.add_argument(
        "--config", required=True, help=f"a file or one of {', '.join(BUNDLED)}; variants follow a colon, as in :small"
    )
    options, overrides = parser.parse_known_args(arguments)
    config = load_config(options.config, overrides)
    check_config(config)
    return options, config


def add_model_options(
    parser: argparse.ArgumentParser, repeated: bool = False, precision: bool = True, required: bool = True
) -> None:
    """Adds `--model` (a list if `repeated`), `--noflip` and, if `precision`, `--precision`."""
    parser.add_argument(
        "--model",
        required=required,
        action="append" if repeated else "store",
        metavar="RUN",
        help="a run directory, an export, a model file or hf://owner/name"
        + ("" if required else " (default: the pretrained model)"),
    )
    parser.add_argument("--noflip", dest="flip", action="store_false", help="do not average with the mirror image")
    if precision:
        parser.add_argument("--precision", default="auto", choices=("auto", "float32", "bfloat16", "int8"))


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `get_data_config` reads."""
    parser.add_argument("--data", dest="root", metavar="PATH", help="the dataset (default: the model's training data)")
    parser.add_argument("--layout", choices=LAYOUTS, help="default: detected from the files")
    parser.add_argument("--trial", type=int, help="RegDB's trial (default: the model's training trial)")
    parser.add_argument("--official_galleries", metavar="FILE", help="SYSU-MM01's rand_perm_cam.mat")


def get_data_config(options: argparse.Namespace, training_data: DataConfig) -> DataConfig:
    """Returns `training_data` with the values that the options of `add_data_options` override."""
    from hos_jax.data.dataset import detect_layout

    values = {name: getattr(options, name) for name in ("root", "layout", "trial", "official_galleries")}
    if options.root and not options.layout:
        values["layout"] = detect_layout(options.root)
    return dataclasses.replace(training_data, **{name: value for name, value in values.items() if value is not None})


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `initialize_jax` reads."""
    group = parser.add_argument_group("multiple hosts")
    group.add_argument("--distributed", action="store_true", help="join the TPU pod, Slurm job or Open MPI job")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="on any other cluster: the address of process 0")
    group.add_argument("--process_count", type=int)
    group.add_argument("--process_index", type=int)


def initialize_jax(options: argparse.Namespace | None = None) -> None:
    """Selects the hosts and the compilation cache. Call it before the first JAX computation.

    Args:
        options: The parsed options of `add_cluster_options`, or None for a command that runs on one host.
    """
    cluster = [getattr(options, name, None) for name in ("coordinator", "process_count", "process_index")]
    if not getattr(options, "distributed", False) and cluster == [None, None, None]:
        shared.restrict_to_local_host()
        shared.enable_compilation_cache(_MIN_CACHED_COMPILE_SECONDS)
        return

    from hos_jax.parallel import hosts

    hosts.join_cluster(*cluster)
    if not hosts.is_leader():
        logging.getLogger("hos_jax").setLevel(logging.ERROR)
    # Only process 0 writes JAX's cache. If it alone found an entry, the other GPU hosts would wait for its part of the
    # autotuning. So the cache is in the workdir, which every host reads, or there is none.
    if workdir := getattr(options, "workdir", None):
        directory = os.path.join(os.path.expanduser(workdir), "compiled")
        shared.enable_compilation_cache(_MIN_CACHED_COMPILE_SECONDS, directory)


def run(main: Callable[[], None]) -> None:
    """Runs a command's `main` with huge pages and logging. Invalid input exits with a message and no traceback."""
    restart_with_huge_pages()
    shared.configure_logging("hos_jax")
    with shared.report_errors():
        main()
