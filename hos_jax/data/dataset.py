"""Opens a dataset of any layout for training or evaluation, and rejects one that cannot give a valid score."""

import dataclasses
import logging
import os

import numpy as np

from hos_jax.config import DataConfig
from hos_jax.data import splits
from hos_jax.data.cache import UNREADABLE_HASH, compute_content_hashes
from hos_jax.data.combination import combine_datasets, separate_provenance, split_roots
from hos_jax.data.layouts import LAYOUTS
from hos_jax.data.links import apply_links
from hos_jax.data.provenance import (
    Provenance,
    check_unseen,
    compute_format1_mask,
    compute_provenance,
    compute_seen_mask,
    find_seen_identities,
)
from hos_jax.data.table import Dataset, EvaluationProtocol, ImageTable, create_bidirectional_protocols, has_valid_match
from hos_jax.data.tracks import fill_missing_identities, list_tracks
from ish_jax.io.errors import InputError
from ish_jax.io.files import is_bucket_path, resolve_path
from ish_jax.io.manifest import DISTRACTOR_IDENTITY

_log = logging.getLogger(__name__)


def detect_layout(path: str) -> str:
    """Returns the layout whose marker file is in `path`, or "custom". For a list of datasets, that of the first.

    Raises:
        InputError: If `path` is missing.
    """
    path = split_roots(path)[0]
    root = resolve_path(path)
    if not root.exists():
        raise InputError(f"No dataset at {path}.")
    matches = (name for name, layout in LAYOUTS.items() if layout.marker and (root / layout.marker).exists())
    return next(matches, "custom")


def split_config(config: DataConfig) -> list[DataConfig]:
    """Returns a config for each dataset that `config.root` lists. The layouts of a list are detected.

    Raises:
        InputError: If a listed dataset is missing, or is listed twice.
    """
    roots = split_roots(config.root)
    if roots == [config.root] or config.layout == "synthetic":
        return [config]
    if len({os.path.realpath(os.path.expanduser(root)) for root in roots}) < len(roots):
        raise InputError(f"{config.root} lists a dataset twice.")
    return [dataclasses.replace(config, root=root, layout=detect_layout(root)) for root in roots]


def read_dataset(config: DataConfig) -> Dataset:
    """Lists a dataset's images without reading them. It has no protocols, and unsplit rows have the split ""."""
    return combine_datasets([_read_single_dataset(part) for part in split_config(config)])


def _read_single_dataset(config: DataConfig) -> Dataset:
    layout = LAYOUTS[config.layout]
    if config.layout == "synthetic":
        return layout.read("", config)
    if is_bucket_path(config.root) and config.layout != "tfds":
        raise InputError("Only the tfds layout can be read from a bucket. Copy the files, or run hos_jax.prepare.")
    root = config.root if is_bucket_path(config.root) else os.path.abspath(os.path.expanduser(config.root))
    if config.root and (resolve_path(root) / layout.marker.partition("/")[0]).exists():
        dataset = layout.read(os.fspath(resolve_path(root)), config)
        if (dataset.table.identity == "").any():
            table, needs_linking = fill_missing_identities(dataset.table)
            return dataset._replace(table=table, needs_linking=needs_linking)
        return dataset
    problem = f"No dataset at {root}." if config.root else "No dataset was specified."
    action = f"Put it at {root}, or pass" if config.root else "Pass"
    raise InputError(
        f"{problem}\n{layout.description}\n"
        f"{action} its path as --config.data.root=PATH (--data=PATH to evaluate).\n"
        "To try HOS-Net with no dataset, run the demo: python -m hos_jax.train --config=demo"
    )


def open_dataset(config: DataConfig, trained_on: Provenance | None = None, run_digest: str = "") -> Dataset:
    """Opens a dataset for training, with every row assigned to a split.

    Args:
        config: The dataset and its split settings. Each dataset of a list is split as it would be alone.
        trained_on: The provenance of the model that training starts from. Its identities are kept out of a test split
            that is drawn here, and rejected in one that the data specifies.
        run_digest: The data digest that an existing run or model recorded. A run of format 1 drew its splits by
            permutation, and gets those splits again.

    Returns:
        The dataset with its test protocols.

    Raises:
        InputError: If the dataset is missing or invalid, the splits overlap, or no query can have a match.
    """
    return combine_datasets(open_listed_datasets(config, trained_on, run_digest))


def open_listed_datasets(
    config: DataConfig, trained_on: Provenance | None = None, run_digest: str = ""
) -> list[Dataset]:
    """Returns the datasets that `open_dataset`, which documents the arguments, combines."""
    trained_on = separate_provenance(trained_on) if trained_on else None
    parts = split_config(config)
    datasets = [_open_single_dataset(part, trained_on, run_digest, is_alone=len(parts) == 1) for part in parts]
    if len(datasets) > 1:
        combined = combine_datasets(datasets)
        _check_has_protocols(combined)
        roots = np.repeat([dataset.root for dataset in datasets], [len(dataset.table) for dataset in datasets])
        groups = {dataset.root: np.flatnonzero(roots == dataset.root) for dataset in datasets}
        splits.check_disjoint_content(combined.table.path, groups, "{} and {}")
    return datasets


def _open_single_dataset(config: DataConfig, trained_on: Provenance | None, run_digest: str, is_alone: bool) -> Dataset:
    listed = _read_single_dataset(config)
    if listed.needs_linking:
        list_tracks(listed.table)  # refuses too many tracks and invalid times before any image is read
    if config.links:
        if not listed.needs_linking:
            raise InputError(f"data.links is set, but every image of {listed.root} already has an identity.")
        listed = listed._replace(table=apply_links(listed.table, config.links))
    by_name = listed.layout == "custom"  # A benchmark's identities are fixed, so it takes an exact fraction.
    digests = [digest for digest in (run_digest, trained_on.digest if trained_on else "") if digest]
    if by_name and digests:
        provenance = compute_provenance(listed._replace(table=_assign_splits(listed, config, by_name=False)))
        by_name = not any(map(provenance.matches_digest, digests))
    table = _assign_splits(listed, config, by_name, trained_on if by_name else None)
    splits.report_unused_images(table)
    splits.check_disjoint_images(table)
    if len(table.get_indices("validation")):
        _check_matches(table, create_bidirectional_protocols(table, "validation"), "validation")
    dataset = listed._replace(table=table)
    if len(table.get_indices("test")) or (is_alone and not dataset.needs_linking):
        dataset = _add_protocols(dataset, config)
    if trained_on:
        check_unseen(trained_on, dataset)
    return dataset


def _assign_splits(
    dataset: Dataset, config: DataConfig, by_name: bool, trained_on: Provenance | None = None
) -> ImageTable:
    table, unsplit = dataset.table, dataset.table.get_indices("")
    if len(unsplit):
        seen = find_seen_identities(trained_on, dataset, unsplit) if trained_on else None
        table = table.with_split(unsplit, "train").with_split(table.identity == DISTRACTOR_IDENTITY, "test")
        table = splits.hold_out_identities(table, "test", config.test_share, config.split_seed, by_name, seen)
    splits.check_disjoint_identities(table)
    if not dataset.needs_linking:
        table = splits.exclude_unpaired_identities(table, "train")
    elif config.validation_share and not len(table.get_indices("validation")):
        raise InputError(
            "data.validation_share cannot hold people out of tracks without identities. Give them the split validation."
        )
    table = table.with_split((table.identity == DISTRACTOR_IDENTITY) & (table.split == "train"), "unused")
    if config.validation_share and len(table.get_indices("train")) and not len(table.get_indices("validation")):
        table = splits.hold_out_identities(table, "validation", config.validation_share, config.split_seed, by_name)
    return table


def open_evaluation_dataset(config: DataConfig, trained_on: Provenance) -> Dataset:
    """Opens the images that a model is scored on. Training images do not have to exist.

    If the data specifies splits, these are its test images. Otherwise they are the images of every identity that the
    model has not seen: all of new data, or the test split of the model's own data.

    Args:
        config: The dataset.
        trained_on: The model's provenance.

    Returns:
        A dataset whose table has only test rows, with its protocols.

    Raises:
        InputError: If the model has seen a specified test identity, or no query can have a match.
    """
    parts, trained_on = split_config(config), separate_provenance(trained_on)
    dataset = combine_datasets([_open_test_split(part, trained_on, is_alone=len(parts) == 1) for part in parts])
    _check_has_protocols(dataset)
    return dataset


def _open_test_split(config: DataConfig, trained_on: Provenance, is_alone: bool) -> Dataset:
    dataset = _read_single_dataset(config)
    table, unsplit = dataset.table, dataset.table.get_indices("")
    if dataset.needs_linking and not len(table.get_indices("test")):
        raise InputError(f"{dataset.root} has tracks without identities. Scoring needs identities with the split test.")
    if len(unsplit):
        seen = compute_seen_mask(trained_on, dataset, unsplit)
        if seen.all():
            raise InputError(f"All identities in {dataset.root} are among this model's training identities.")
        table = table.with_split(unsplit[~seen], "test")
        if seen.any():
            names = np.unique(table.identity[unsplit[seen]])
            _log.info("Excluded %d identities that the model has seen: %s", len(names), splits.format_names(names))
            table = splits.exclude_unpaired_identities(table, "test")  # As in training, where they are in no split.
            splits.report_unused_images(table)
    else:
        splits.check_disjoint_identities(table)
        check_unseen(trained_on, dataset)
    dataset = dataset._replace(table=table.select_rows(table.get_indices("test")))
    return _add_protocols(dataset, config) if len(dataset.table) or is_alone else dataset


def anonymize_provenance(trained_on: Provenance, config: DataConfig) -> Provenance:
    """Returns the provenance for an export: content hashes only, which reveal nothing without the image itself.

    Args:
        trained_on: The model's provenance. Its format 1 hashes could confirm a guessed name, so they are replaced with
            the content hashes of the training images that still exist.
        config: The model's dataset, which is read only if there are format 1 hashes.
    """
    hashes = trained_on.content_hashes
    if len(trained_on.image_hashes):
        try:
            table = read_dataset(config).table
            paths = table.path[compute_format1_mask(trained_on, table, np.arange(len(table)))]
        except InputError:
            paths = np.zeros(0, object)
        if not len(paths):
            _log.warning("The training images were not found, so the export cannot recognize them in a test set.")
        hashes = np.union1d(hashes, compute_content_hashes(paths))
    return Provenance(content_hashes=hashes[hashes != UNREADABLE_HASH], content_digest=trained_on.content_digest)


def _add_protocols(dataset: Dataset, config: DataConfig) -> Dataset:
    protocols = LAYOUTS[dataset.layout].create_protocols(dataset.table, config)
    _check_matches(dataset.table, protocols, "test")
    return dataset._replace(protocols=protocols)


def _check_has_protocols(dataset: Dataset) -> None:
    if not dataset.protocols:
        raise InputError(f"None of the datasets {dataset.root} has a test split.")


def _check_matches(table: ImageTable, protocols: list[EvaluationProtocol], split: str) -> None:
    for protocol in protocols:
        if not has_valid_match(table, protocol):
            raise InputError(
                f"No query can have a match in '{protocol.name}': no {split} identity is in both the "
                f"{len(protocol.queries)} queries and the {len(protocol.galleries[0])} gallery images, "
                "on cameras that the protocol compares."
            )
