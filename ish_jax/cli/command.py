"""What the commands of both packages share. Importing this module imports neither JAX nor NumPy."""

import argparse
import importlib
import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ish_jax.io.errors import InputError
from ish_jax.io.text import escape_control_characters


def create_parser(module_name: str, description: str | None) -> argparse.ArgumentParser:
    """Returns the parser of `python -m module_name`. It accepts no abbreviated flags."""
    return argparse.ArgumentParser(f"python -m {module_name}", description=description, allow_abbrev=False)


def list_commands(package_name: str, module_names: Sequence[str], argv: Sequence[str] | None = None) -> None:
    """Implements `python -m package_name`: prints each command with the first line of its docstring.

    Args:
        package_name: "hos_jax" or "ish_jax".
        module_names: The command modules, relative to the package, such as "train" or "search.__main__".
        argv: The command-line arguments. Any argument but `--help` is a usage error.
    """
    commands = {}
    for module_name in module_names:
        module = importlib.import_module(f"{package_name}.{module_name}")
        commands[module.__name__.removesuffix(".__main__")] = (module.__doc__ or "").partition("\n")[0]
    width = max(map(len, commands))
    lines = [f"  python -m {name:{width}}  {summary}" for name, summary in commands.items()]
    parser = create_parser(package_name, "\n".join(["Commands (each takes --help):", *lines]))
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    _, unknown_arguments = parser.parse_known_args(argv)
    if unknown_arguments:
        parser.error(f"this only lists the commands; run one as python -m {package_name}.COMMAND")
    print(parser.description)


@contextmanager
def report_errors() -> Iterator[None]:
    """Exits with a message in place of a traceback on `InputError`, `OSError` or Ctrl-C. Also works as a decorator."""
    try:
        yield
    except BrokenPipeError:  # As after `| head`. Flushing stdout at exit would raise again.
        sys.stdout = None
        sys.exit(1)
    except (InputError, OSError) as error:
        sys.exit(f"error: {escape_control_characters(str(error), keep_newlines=True)}")
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted.", file=sys.stderr)
        sys.exit(130)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record), keep_newlines=True)


def configure_logging(package_name: str) -> None:
    """Sends the package's INFO messages, and both packages' warnings, to stderr with control characters escaped."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # The default is a multiprocessing lock, which starts a tracker process.
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    for name in {package_name, "ish_jax"}:
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).propagate = False
    logging.getLogger(package_name).setLevel(logging.INFO)


def restrict_to_local_host() -> None:
    """Makes the TPU runtime use only this host's chips. Call it before the first JAX computation.

    On one host of a slice, the runtime otherwise waits for the other hosts. Other devices ignore these variables.
    """
    os.environ.update(TPU_PROCESS_BOUNDS="1,1,1", TPU_HOST_BOUNDS="1,1,1", CLOUD_TPU_TASK_ID="0")


def enable_compilation_cache(min_compile_seconds: float, directory: str | None = None) -> None:
    """Keeps compiled programs between runs, unless JAX already has a cache directory.

    Args:
        min_compile_seconds: Programs that compile faster than this are not stored.
        directory: A local or bucket directory. The default is in the user's cache.
    """
    import jax

    from ish_jax.io.files import get_cache_directory, is_bucket_path

    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    directory = directory or str(get_cache_directory("compiled"))
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", min_compile_seconds)
    if is_bucket_path(directory):  # XLA's own caches, which JAX puts in the same directory, need a local one.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
