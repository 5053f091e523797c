"""Training, query and database sets that share no image."""

import contextlib
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ish_jax.config import DataConfig
from ish_jax.data.image_sets import find_images_at_one_depth
from ish_jax.data.reading import read_sets
from ish_jax.data.sets import rank_within_class, sample_balanced
from ish_jax.encoders.images import image_features
from ish_jax.io.errors import InputError
from ish_jax.io.text import normalize_name
from ish_jax.io.tfds import import_tfds


class LabelledSets(NamedTuple):
    """(n_i, d) sets and their (sets,) labels."""

    sets: list[np.ndarray]
    labels: np.ndarray

    def take(self, indices: np.ndarray) -> "LabelledSets":
        """Returns the sets at `indices`."""
        return LabelledSets([self.sets[index] for index in indices], self.labels[indices])


class Split(NamedTuple):
    """The sets of one seed."""

    train: LabelledSets
    query: LabelledSets
    database: LabelledSets
    stills: LabelledSets | None = None  # the q side of ISH⁰


def _hide_gpus_from_tensorflow() -> None:
    """TensorFlow only decodes images here, but it would allocate the memory of every GPU that it can see."""
    if importlib.util.find_spec("tensorflow") is not None:
        tensorflow = importlib.import_module("tensorflow")
        with contextlib.suppress(RuntimeError):  # The caller's own program has already initialized its devices.
            tensorflow.config.set_visible_devices([], "GPU")


def _load_tfds_images(name: str, features: str) -> tuple[np.ndarray, np.ndarray]:
    tfds = import_tfds(f"data.source={name}, which is not a directory,")
    _hide_gpus_from_tensorflow()
    try:
        source = tfds.data_source(name, split="all")
    except tfds.core.registered.DatasetNotFoundError:
        raise InputError(f"{name} is neither a directory nor a dataset in TensorFlow Datasets.") from None
    except Exception as error:  # Downloads and builders raise types with no common base class.
        remedy = "the 'tensorflow' extra" if isinstance(error, ImportError) else "the network"
        raise InputError(
            f"TensorFlow Datasets could not prepare {name} ({type(error).__name__}: {error}). "
            f"The first use needs {remedy}. A directory of class directories does not."
        ) from error
    labels = []

    def get_image(record: dict[str, np.ndarray]) -> np.ndarray:
        if not {"image", "label"} <= record.keys():
            raise InputError(f"the dataset {name} has no 'image' and 'label'")
        labels.append(record["label"])
        return record["image"]

    return image_features(map(get_image, source), features), np.array(labels)


def load_labelled_images(source: str, features: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns (images, d) features and (images,) labels. In a directory, an image's label is its parent's name."""
    if Path(source).is_dir():
        files = find_images_at_one_depth(Path(source))
        return image_features(files, features), np.array([normalize_name(file.parent.name) for file in files])
    if source == "digits":
        from sklearn.datasets import load_digits

        return load_digits(return_X_y=True)
    if Path(source).is_absolute() or Path(source).exists():
        raise InputError(f"{source} is not a directory of class directories")
    return _load_tfds_images(source, features)


def _split_classes(labels: np.ndarray, held_out_count: int, rng: np.random.Generator) -> list[np.ndarray]:
    classes = np.unique(labels)
    if not held_out_count:
        return [classes, classes]
    if not 2 <= held_out_count <= len(classes) - 2:
        raise InputError(f"held_out_classes is {held_out_count}, but each side needs two of the {len(classes)} classes")
    return np.split(rng.permutation(classes), [len(classes) - held_out_count])


def sample_split(points: np.ndarray, labels: np.ndarray, data: DataConfig, seed: int) -> Split:
    """Samples sets from three pools that are the same for every seed. Images recur between the sets of one pool."""
    ratios = np.array(data.pool_shares)
    if ratios.shape != (3,) or ratios.min() < 0 or not ratios.any() or not 1 <= data.min_size <= data.max_size:
        raise InputError("pool_shares needs three non-negative integers, and sizes need 1 <= min_size <= max_size")
    pool_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    members = {label: pool_rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)}
    pools = {
        label: np.split(indices, len(indices) * ratios.cumsum()[:2] // ratios.sum())
        for label, indices in members.items()
    }

    def sample_sets(name: str, count: int, pool_by_label: dict[object, np.ndarray]) -> LabelledSets:
        for label, pool in pool_by_label.items():
            if len(pool) < data.max_size:
                raise InputError(f"class {label} has {len(pool)} {name} images, too few for sets of {data.max_size}")
        set_labels = np.resize(list(pool_by_label), count)
        sizes = rng.integers(data.min_size, data.max_size + 1, count)
        samples = (
            rng.choice(pool_by_label[label], size, replace=False) for label, size in zip(set_labels, sizes, strict=True)
        )
        return LabelledSets([points[indices] for indices in samples], set_labels)

    training_classes, test_classes = _split_classes(labels, data.held_out_classes, rng)
    return Split(
        sample_sets(
            "training",
            data.train_sets,
            {c: members[c] if data.held_out_classes else pools[c][0] for c in training_classes},
        ),
        sample_sets("query", data.query_sets, {label: pools[label][1] for label in test_classes}),
        sample_sets("database", data.database_sets, {label: pools[label][2] for label in test_classes}),
    )


def split_given_sets(all_sets: LabelledSets, data: DataConfig, seed: int) -> Split:
    """Splits whole sets: training sets evenly over the classes, queries at random, and the rest as database."""
    rng = np.random.default_rng(seed)
    training_classes, test_classes = _split_classes(all_sets.labels, data.held_out_classes, rng)
    classes = np.unique(all_sets.labels, return_inverse=True)[1]
    # Half of a rare class stays for the search.
    is_available = data.held_out_classes > 0 or rank_within_class(classes, rng) < np.bincount(classes)[classes] / 2
    eligible = np.flatnonzero(np.isin(all_sets.labels, training_classes) & is_available)
    train = eligible[sample_balanced(classes[eligible], data.train_sets, rng)]
    test_indices = rng.permutation(np.setdiff1d(np.flatnonzero(np.isin(all_sets.labels, test_classes)), train))
    if len(train) < data.train_sets or len(test_indices) <= data.query_sets:
        raise InputError(
            f"{len(classes)} sets are too few for {data.train_sets} training sets (at most half of a class), "
            f"{data.query_sets} queries and a database; lower data.train_sets or data.query_sets"
        )
    return Split(*map(all_sets.take, (train, *np.split(test_indices, [data.query_sets]))))


def reduce_to_stills(split: Split, seed: int) -> Split:
    """Reduces the queries, and half of the training sets, to one image each."""
    rng = np.random.default_rng(seed)

    def sample_one_point(part: LabelledSets) -> LabelledSets:
        return LabelledSets([points[rng.integers(len(points), size=1)] for points in part.sets], part.labels)

    is_in_q = rank_within_class(np.unique(split.train.labels, return_inverse=True)[1], rng) % 2 == 1
    q, r = split.train.take(np.flatnonzero(is_in_q)), split.train.take(np.flatnonzero(~is_in_q))
    return Split(r, sample_one_point(split.query), split.database, sample_one_point(q))


def load_protocol(data: DataConfig) -> tuple[Callable[[int], Split], dict[str, object]]:
    """Reads the data once. Returns the split for a seed, and the metadata that the commands need in a model."""
    if not data.source:
        raise InputError("data.source is empty. Pass --config.data.source=PATH")
    if min(data.train_sets, data.query_sets, data.database_sets) < 1:
        raise InputError("train_sets, query_sets and database_sets must be positive")
    metadata: dict[str, object]
    if data.sampled:
        split = partial(sample_split, *load_labelled_images(data.source, data.features), data)
        metadata = {"features": None if data.source == "digits" else data.features}
    else:
        collection = read_sets(data.source, data.features)
        split = partial(
            split_given_sets, LabelledSets(collection.sets, np.array(collection.get_training_labels())), data
        )
        metadata = {"features": data.features if collection.thumbnails else None, "columns": collection.columns}
    return (lambda seed: reduce_to_stills(split(seed), seed)) if data.stills else split, metadata
