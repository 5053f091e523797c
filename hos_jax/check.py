"""Decodes every image of a dataset, reports everything that would stop training, and summarizes the splits."""

import sys
from typing import TYPE_CHECKING

from hos_jax.cli import command
from hos_jax.config import LAYOUTS, DataConfig

if TYPE_CHECKING:
    from hos_jax.data.table import Dataset


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, by default those of the process."""
    parser = command.create_parser("check", __doc__)
    parser.add_argument("data", metavar="PATH", help="a dataset directory or a CSV manifest, or several with commas")
    parser.add_argument("--layout", choices=LAYOUTS, help="default: detected from the files")
    parser.add_argument("--trial", type=int, default=1, help="RegDB's trial (default: 1)")
    options = parser.parse_args(arguments)

    from hos_jax.data.dataset import detect_layout, open_listed_datasets
    from ish_jax.io.images import check_readable
    from ish_jax.io.text import escape_control_characters, print_text

    config = DataConfig(options.layout or detect_layout(options.data), options.data, options.trial)
    datasets = open_listed_datasets(config)
    for dataset in datasets:
        if len(datasets) > 1:
            print_text(escape_control_characters(dataset.root), sys.stdout)
        print(format_summary(dataset))
    paths = [path for dataset in datasets for path in dataset.table.path.tolist()]
    check_readable(paths)
    print(f"All {len(paths)} images can be read.")


def format_summary(dataset: "Dataset") -> str:
    """Returns the layout of `dataset`, the counts of each split and modality, and the size of each protocol."""
    import numpy as np

    from hos_jax.data.table import get_modality_name
    from ish_jax.io.manifest import DISTRACTOR_IDENTITY
    from ish_jax.io.text import format_table

    table, rows = dataset.table, []
    for split in ("train", "validation", "test", "unused"):
        for infrared in (False, True):
            indices = table.get_indices(split, infrared)
            if len(indices):
                identities = table.identity[indices]
                _, counts = np.unique(identities[identities != DISTRACTOR_IDENTITY], return_counts=True)
                count_range = f"{counts.min()} to {counts.max()}" if len(counts) else None
                camera_count = len(set(table.camera[indices]))
                rows.append((split, get_modality_name(infrared), len(counts), len(indices), camera_count, count_range))
    lines = [
        f"Layout: {dataset.layout}" + (", synthetic people" if dataset.synthetic else ""),
        format_table(rows, ("split", "modality", "identities", "images", "cameras", "images per identity")),
    ]
    for protocol in dataset.protocols:
        unit = "images" if protocol.tracklets is None else "tracklets"
        lines.append(f"{protocol.name}: {len(protocol.queries)} queries, {len(protocol.galleries[0])} gallery {unit}")
    return "\n".join(lines)


if __name__ == "__main__":
    command.run(main)
