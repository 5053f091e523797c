"""Assigns identities to splits where the data has none, and checks that the splits are disjoint."""

import hashlib
import itertools
import logging

import numpy as np

from hos_jax.data.cache import UNREADABLE_HASH, compute_content_hashes
from hos_jax.data.table import ImageTable
from ish_jax.io.errors import InputError
from ish_jax.io.manifest import DISTRACTOR_IDENTITY

_log = logging.getLogger(__name__)
_SPLITS = ("train", "validation", "test")
_MIN_IDENTITIES = 2  # On each side of a split.


def hold_out_identities(
    table: ImageTable, split: str, fraction: float, seed: int, by_name: bool, excluded: np.ndarray | None = None
) -> ImageTable:
    """Moves some of the training identities that have both modalities to another split.

    Args:
        table: The images.
        split: "test" or "validation".
        fraction: The fraction of the identities to move.
        seed: Selects the identities.
        by_name: If True, each identity is moved with probability `fraction` by a hash of its name, so that adding or
            removing others does not change its split. If False, exactly `fraction` of a random permutation is moved.
        excluded: Identities that must stay in the training split.

    Returns:
        The new table. At least two identities are moved and at least two stay.

    Raises:
        InputError: If there are too few identities.
    """
    paired = table.get_paired_identities("train")
    candidates = paired if excluded is None else np.setdiff1d(paired, excluded)
    if not len(paired):
        raise InputError("No identity has images in both modalities, so no query can have a match.")
    if len(paired) < 2 * _MIN_IDENTITIES:
        raise InputError(
            f"Only {len(paired)} identities with images in both modalities are available for training and {split}; "
            f"at least {2 * _MIN_IDENTITIES} are required, {_MIN_IDENTITIES} for each."
        )
    if len(candidates) < _MIN_IDENTITIES:
        raise InputError(f"The {split} split requires {_MIN_IDENTITIES} identities that the model was not trained on.")
    if by_name:
        draws = np.array([_hash_to_unit_interval(f"{split}/{seed}/{identity}") for identity in candidates])
        ordered, count = candidates[np.argsort(draws)], int((draws < fraction).sum())
    else:
        ordered, count = np.random.default_rng(seed).permutation(candidates), round(fraction * len(candidates))
    held_out = ordered[: np.clip(count, _MIN_IDENTITIES, len(paired) - _MIN_IDENTITIES)]
    return table.with_split(np.isin(table.identity, held_out), split)


def _hash_to_unit_interval(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogateescape")).digest()[:8]) / 2**64


def exclude_unpaired_identities(table: ImageTable, split: str) -> ImageTable:
    """Marks the identities of `split` that have only one modality as "unused"."""
    unpaired = np.setdiff1d(table.get_identities(split), table.get_paired_identities(split))
    return table.with_split(np.isin(table.identity, unpaired), "unused")


def report_unused_images(table: ImageTable) -> None:
    """Logs the identities and the distractor images that are in no split."""
    unpaired = table.get_identities("unused")
    if len(unpaired):
        _log.warning("Excluded %d identities that have one modality only: %s", len(unpaired), format_names(unpaired))
    distractor_count = np.count_nonzero(table.identity[table.get_indices("unused")] == DISTRACTOR_IDENTITY)
    if distractor_count:
        _log.warning("Excluded %d training images with the unknown identity %s.", distractor_count, DISTRACTOR_IDENTITY)


def check_disjoint_identities(table: ImageTable) -> None:
    """Raises InputError if an identity is in two splits."""
    for first, second in itertools.combinations(_SPLITS, 2):
        shared = np.intersect1d(table.get_identities(first), table.get_identities(second))
        if len(shared):
            raise InputError(
                f"{len(shared)} identities are in both the {first} and {second} splits: {format_names(shared)}."
            )


def check_disjoint_images(table: ImageTable) -> None:
    """Raises InputError if images in two splits have the same content, whatever their names and identities."""
    check_disjoint_content(table.path, {split: table.get_indices(split) for split in _SPLITS}, "the {} and {} splits")


def check_disjoint_content(paths: np.ndarray, groups: dict[str, np.ndarray], description: str) -> None:
    """Raises InputError if images in two groups have the same pixels.

    Args:
        paths: The images, of shape (images,).
        groups: The indices in `paths` of each group, by name.
        description: Names two groups in the message, with a `{}` for each.
    """
    hashes = compute_content_hashes(paths)[:, 1]
    groups = {name: indices[hashes[indices] != UNREADABLE_HASH] for name, indices in groups.items()}
    for (first, first_indices), (second, second_indices) in itertools.combinations(groups.items(), 2):
        shared, in_first, in_second = np.intersect1d(hashes[first_indices], hashes[second_indices], return_indices=True)
        if len(shared):
            raise InputError(
                f"{len(shared)} images are in both {description.format(first, second)}. For example, "
                f"{paths[first_indices[in_first[0]]]} and {paths[second_indices[in_second[0]]]} are equal."
            )


def format_names(names: np.ndarray | list[str]) -> str:
    """Joins the first 20 of `names` for a message."""
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
