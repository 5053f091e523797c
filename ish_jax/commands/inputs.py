"""What the commands share: setting up JAX, encoding their inputs, and keeping set ids distinct."""

import argparse
import hashlib
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ish_jax.cli.command import enable_compilation_cache, restrict_to_local_host
from ish_jax.io.errors import InputError
from ish_jax.retrieval import DEFAULT_SHORTLIST

if TYPE_CHECKING:
    import numpy as np

    from ish_jax import SetHasher
    from ish_jax.data.reading import SetCollection
    from ish_jax.learners.encoder import Encoding

SETS_HELP = (
    "a directory whose subdirectories of images are the sets, a manifest of images, one image, "
    "or an .npz or .csv file of points"
)


class EncodedInput(NamedTuple):
    """The sets of one command-line path. `collection` has their ids and labels, but no longer their points."""

    collection: "SetCollection"
    encoding: "Encoding"
    training_set_count: int  # how many of them `fit` was given; counted only for the split "test"

    @property
    def root(self) -> Path:
        """The absolute path that `ids` are relative to."""
        return self.collection.root

    @property
    def ids(self) -> list[str]:
        """The id of each set."""
        return self.collection.ids


def add_shortlist_option(parser: argparse.ArgumentParser) -> None:
    """Adds `--shortlist` to `parser`."""
    help_text = "the number of nearest codes to re-rank; 0 ranks by Hamming distance (default: %(default)s)"
    parser.add_argument("--shortlist", type=int, default=DEFAULT_SHORTLIST, help=help_text)


def initialize_jax() -> None:
    """Uses only this host's devices, and keeps compiled programs between runs."""
    restrict_to_local_host()
    enable_compilation_cache(min_compile_seconds=0)


def hash_sets(sets: Sequence["np.ndarray"]) -> list[str]:
    """Returns a digest of each set's points, whatever their order."""
    return [hashlib.sha256(b"".join(sorted(point.tobytes() for point in points))).hexdigest()[:16] for points in sets]


def read_input(hasher: "SetHasher", path: Path, side: str, split: str | None = None) -> EncodedInput:
    """Reads the sets at `path` as the training sets were read, and encodes them for `side`. See `read_sets`."""
    from ish_jax import read_sets

    features = hasher.metadata.get("features")
    collection = read_sets(path, features or "gist", hasher.columns, split=split)
    if collection.thumbnails and not features:
        raise InputError(f"{path} holds images, but the model was fitted on feature vectors.")
    training_hashes = set(hasher.metadata.get("training_sets", ()) if split == "test" else ())
    seen_count = sum(digest in training_hashes for digest in hash_sets(collection.sets)) if training_hashes else 0
    try:
        return EncodedInput(replace(collection, sets=[]), hasher.compute_encoding(collection.sets, side), seen_count)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read_inputs(hasher: "SetHasher", paths: Sequence[Path], side: str) -> list[EncodedInput]:
    """Applies `read_input` to each of `paths`. A repeated path is read once."""
    return [read_input(hasher, path, side) for path in {path.resolve(): path for path in paths}.values()]


def choose_id_prefixes(inputs: Sequence[EncodedInput], reserved_ids: Container[str] = ()) -> dict[Path, str]:
    """Chooses a prefix for the ids of each root, so that they differ from each other and from `reserved_ids`.

    Returns:
        For each root, "" if its ids are distinct already, and otherwise the fewest last components of its path.
    """
    depths = dict.fromkeys((item.root for item in inputs), 0)
    while True:
        prefixes = {root: "".join(f"{part}/" for part in root.parts[::-1][: depths[root]][::-1]) for root in depths}
        ids = {(item.root, prefixes[item.root] + set_id) for item in inputs for set_id in item.ids}
        counts = Counter(set_id for _, set_id in ids)
        conflicting_roots = {
            root
            for root, set_id in ids
            if (counts[set_id] > 1 or set_id in reserved_ids) and depths[root] < len(root.parts) - 1
        }
        if not conflicting_roots:
            return prefixes
        for root in conflicting_roots:
            depths[root] += 1
