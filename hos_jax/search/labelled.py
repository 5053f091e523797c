"""Embeds a sample of a labelled dataset, for fitting a set hasher or calibrating thresholds."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from hos_jax.data.combination import COMBINED_LAYOUT, split_roots
from hos_jax.data.dataset import detect_layout, open_dataset, read_dataset
from hos_jax.data.provenance import check_unseen, compute_provenance, compute_seen_mask
from hos_jax.data.table import Dataset
from hos_jax.inference.model import Model
from hos_jax.search.items import Item, embed_items
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike, resolve_path
from ish_jax.io.images import create_decode_error


class LabelledSets(NamedTuple):
    """Sets of frames of one identity in one modality. Each list has an element for each set."""

    embeddings: list[np.ndarray]  # each (frames, dimension)
    identities: list[str]
    infrared: list[bool]
    cameras: list[str]


def has_training_data(model: Model) -> bool:
    """Returns whether the dataset that `model` was trained on is where its config says, with all identities."""
    config = model.stored.config.data
    if config.layout == "synthetic":
        return True
    exists = bool(config.root) and all(resolve_path(root).exists() for root in split_roots(config.root))
    return exists and not read_dataset(config).needs_linking


def embed_training_sets(model: Model, root: PathLike | None, flip: bool, max_frames: int = 5) -> LabelledSets:
    """Embeds up to 400 training identities, as one set of up to `max_frames` for each modality.

    Args:
        model: The model.
        root: A labelled dataset, all of which is used if it has no splits. None means the model's own.
        flip: Whether each embedding is averaged with that of the mirror image.
        max_frames: The maximum size of a set.
    """
    dataset = _open_dataset(model, root, "train")
    if dataset.needs_linking:  # Codes would learn to separate one person's tracks.
        raise InputError(f"{dataset.root} has tracks without identities. Name labelled people with --data=PATH.")
    groups = group_images(dataset, "train", max_identities=400, by_camera=False)
    return embed_groups(model, groups, max_frames, flip)


def embed_calibration_sets(
    model: Model, root: PathLike | None, flip: bool, max_identities: int, max_images: int = 8000
) -> LabelledSets:
    """Embeds a sample of the validation identities, as one set for each modality and camera.

    Args:
        model: The model.
        root: A labelled dataset, all of which is used if it has no splits. None means the model's own.
        flip: Whether each embedding is averaged with that of the mirror image.
        max_identities: The size of the sample.
        max_images: The maximum number of images, which the sets share equally.

    Raises:
        InputError: If the model was trained on one of the identities, or the data combines several datasets.
    """
    dataset = _open_dataset(model, root, "validation")
    if dataset.layout == COMBINED_LAYOUT:  # Impostors from another dataset are easier, so thresholds would be too low.
        raise InputError(f"{dataset.root} lists several datasets. Name one site's labelled people with --data=PATH.")
    groups = group_images(dataset, "validation", max_identities, by_camera=True)
    if not compute_provenance(dataset).matches_digest(model.stored.trained_on.digest):  # not its own validation split
        check_unseen(model.stored.trained_on, dataset, "validation")
    groups = dict(list(groups.items())[: max_images // 2])
    return embed_groups(model, groups, max_images // len(groups), flip)


type ImageGroups = dict[tuple[str, bool, str], list]  # the images of each identity, modality and camera


def group_images(dataset: Dataset, split: str, max_identities: int, by_camera: bool) -> ImageGroups:
    """Returns the shuffled images of a seeded sample of the identities in `split`. Without `by_camera`, it is ""."""
    table = dataset.table
    identities = table.get_identities(split)
    if len(identities) < 2:
        advice = " Or train with --config.data.validation_share=0.1." if split == "validation" else ""
        raise InputError(f"{dataset.root} has no {split} people. Name other labelled people with --data=PATH.{advice}")
    rng, indices = np.random.default_rng(0), table.get_indices(split)
    indices = indices[np.isin(table.identity[indices], rng.permutation(identities)[:max_identities])]
    groups = collections.defaultdict(list)
    for index in rng.permutation(indices):
        camera = str(table.camera[index]) if by_camera else ""
        groups[str(table.identity[index]), bool(table.infrared[index]), camera].append(table.path[index])
    return dict(sorted(groups.items()))


def embed_groups(model: Model, groups: ImageGroups, max_frames: int, flip: bool) -> LabelledSets:
    """Embeds the first `max_frames` images of each group. Raises InputError if any is unreadable."""
    items = [Item(identity, images[:max_frames], infrared) for (identity, infrared, _), images in groups.items()]
    problems: list[str] = []
    embeddings = dict(embed_items(model, items, flip, problems))
    if problems:
        raise create_decode_error(problems)
    identities, infrared, cameras = map(list, zip(*groups, strict=True))
    return LabelledSets([embeddings[index] for index in range(len(items))], identities, infrared, cameras)


def _open_dataset(model: Model, root: PathLike | None, split: str) -> Dataset:
    config, trained_on = model.stored.config.data, model.stored.trained_on
    if root is None and not config.root and config.layout != "synthetic":
        raise InputError("This model does not say where its dataset is. Name labelled people with --data=PATH.")
    if root is not None:
        config = dataclasses.replace(config, root=str(root), layout=detect_layout(str(root)))
    if root is not None and config.layout == "custom":
        # New identities need no test split, and all belong to `split` if the data has no splits.
        dataset = read_dataset(config)
        table = dataset.table
        could_be_training_data = np.isin(table.split, ["", "test"]).any()
        if not (could_be_training_data and compute_seen_mask(trained_on, dataset, np.arange(len(table))).any()):
            return dataset._replace(table=table.with_split(table.get_indices(""), split))
    return open_dataset(config, trained_on)
