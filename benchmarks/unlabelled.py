"""Removes the training identities from manifests, to measure training on tracks with `benchmarks.accuracy`.

The manifests need the columns identity, camera, track and split, with each track's images in time order. Test rows
are unchanged.
"""

import argparse
import collections
import os
from pathlib import Path

import numpy as np

from ish_jax.io.csv_reader import open_csv
from ish_jax.io.manifest import resolve_listed_path
from ish_jax.io.text import write_csv

_COLUMNS = ("path", "identity", "modality", "camera", "track", "split")


def remove_identities(manifest: Path, output: Path, drop_fraction: float, piece_count: int) -> None:
    """Writes `manifest` without `drop_fraction` of each camera's training people, and their tracks in pieces."""
    with open_csv(manifest, _COLUMNS) as table:
        rows = [dict(zip(table.columns, values, strict=True)) for _, values in table.records]
    people, tracks = collections.defaultdict(set), collections.defaultdict(list)
    for row in rows:
        row["path"] = os.path.relpath(resolve_listed_path(manifest.parent, row["path"]), output.parent)
        if row["split"] == "train":
            people[row["camera"]].add(row["identity"])
            tracks[row["camera"], row["identity"], row["track"]].append(row)
    rng, kept_rows = np.random.default_rng(0), [row for row in rows if row["split"] != "train"]
    dropped = {
        camera: rng.permutation(sorted(names))[: round(drop_fraction * len(names))].tolist()
        for camera, names in people.items()
    }
    for (camera, identity, _), track_rows in tracks.items():
        if identity not in dropped[camera]:
            for indices in np.array_split(np.arange(len(track_rows)), piece_count):
                name = rng.bytes(6).hex()  # says nothing about the identity
                kept_rows += [track_rows[index] | {"identity": "", "track": name} for index in indices]
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("x", encoding="utf-8", newline="") as file:
        write_csv(file, [_COLUMNS, *([row[name] for name in _COLUMNS] for row in kept_rows)])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.unlabelled", description=__doc__)
    parser.add_argument("manifests", nargs="+", type=Path, metavar="MANIFEST")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="receives a manifest of each name")
    parser.add_argument("--drop", type=float, default=0, help="the fraction of training people that each camera loses")
    parser.add_argument("--pieces", type=int, default=1, help="how many pieces each track is cut into")
    options = parser.parse_args(arguments)
    for manifest in options.manifests:
        remove_identities(manifest.resolve(), options.out.resolve() / manifest.name, options.drop, options.pieces)


if __name__ == "__main__":
    main()
