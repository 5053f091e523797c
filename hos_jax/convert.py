"""Converts a PyTorch checkpoint of HOS-Net's authors into a model.

Needs PyTorch.
"""

import re
from pathlib import Path
from typing import Any

from hos_jax.cli import command
from hos_jax.config import Config, with_variants
from ish_jax.io.errors import InputError


def main(arguments: list[str] | None = None) -> None:
    """Runs the command on `arguments`, by default `sys.argv`."""
    parser = command.create_parser("convert", __doc__)
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT.t")
    parser.add_argument("--out", required=True, metavar="RUN", help="a new directory for the model")
    parser.add_argument("--trial", type=int, help="the RegDB trial that it was trained on (default: from its name)")
    parser.add_argument("--shared_gem", action="store_true", help="the stripes use p, not p1 (default for SYSU-MM01)")
    options = parser.parse_args(arguments)
    if options.trial is not None and options.trial < 1:
        parser.error(f"--trial must be at least 1; got {options.trial}")
    command.initialize_jax()

    from hos_jax.data.provenance import Provenance
    from hos_jax.inference.pytorch import convert_checkpoint, read_checkpoint
    from hos_jax.inference.storage import CONFIG_FILE, MODEL_FILE, StoredModel, save_model
    from ish_jax.io.files import resolve_path

    output_directory = resolve_path(options.out)
    if (output_directory / MODEL_FILE).exists() or (output_directory / CONFIG_FILE).exists():
        raise InputError(f"{output_directory} already holds a model or a run. Pass another --out.")
    config = with_variants(Config(weights=""), "release")
    config.name = output_directory.name
    config.model, num_classes, variables = convert_checkpoint(read_checkpoint(options.checkpoint), options.shared_gem)
    origin: dict[str, Any] = {"converted_from": options.checkpoint.name}
    trial = options.trial or _parse_trial(options.checkpoint.name)
    if trial:
        config.data.trial = origin["trial"] = trial
    save_model(output_directory / MODEL_FILE, StoredModel(config, num_classes, variables, Provenance(), origin))
    print(f"Wrote a model of {num_classes} training identities to {output_directory}.")


def _parse_trial(filename: str) -> int | None:
    match = re.search(r"trial_?(\d+)", filename)
    return int(match[1]) if match else None


if __name__ == "__main__":
    command.run(main)
