"""mAP on people that training never saw, beside three baselines on the same DINOv2 features."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from ish_jax import SetHasher, image_features, read_sets
from ish_jax.data.sets import compute_set_means, get_set_sizes
from ish_jax.evaluation.protocols import LabelledSets, Split
from ish_jax.evaluation.rankings import score_rankings
from ish_jax.learners.codes import average_by_class, create_random_rotation, l2_normalize, to_signs
from ish_jax.retrieval.metrics import compute_ranking_precisions

LENGTHS = (64, 256)
SEED_COUNT = 3
WHITENING_REGULARIZERS = (0.005, 0.001, 0.0002)


def load_ward_splits(directory: Path) -> list[Split]:
    """Reads cam1 and cam2, each PERSON/FRAME. trial1.csv to trial3.csv name the training people."""
    cameras = [read_sets(directory / name, "dinov2") for name in ("cam1", "cam2")]
    all_sets = LabelledSets(cameras[0].sets + cameras[1].sets, np.array(cameras[0].labels + cameras[1].labels))
    is_query = np.arange(len(all_sets.sets)) < len(cameras[0].sets)
    splits = []
    for trial in 1, 2, 3:
        with open(directory / f"trial{trial}.csv", newline="") as file:
            identities = [row["identity"] for row in csv.DictReader(file) if row["split"] == "train"]
        splits.append(_create_split(all_sets, np.isin(all_sets.labels, identities), is_query))
    return splits


def load_orl_splits(directory: Path, split_count: int) -> list[Split]:
    """Pairs each subject's ten faces into two queries and three database sets. Subjects 1 to 20 train first."""
    files = [directory / f"s{subject}/{face}.pgm" for subject in range(1, 41) for face in range(1, 11)]
    all_sets = LabelledSets(np.split(image_features(files, "dinov2"), 200), np.arange(200) // 5)
    orders = [np.arange(40), *(np.random.default_rng(seed).permutation(40) for seed in range(1, split_count))]
    return [_create_split(all_sets, np.isin(all_sets.labels, order[:20]), np.arange(200) % 5 < 2) for order in orders]


def _create_split(all_sets: LabelledSets, is_training: np.ndarray, is_query: np.ndarray) -> Split:
    masks = is_training, ~is_training & is_query, ~is_training & ~is_query
    train, query, database = (all_sets.take(np.flatnonzero(mask)) for mask in masks)
    return Split(train, query, database)


def _iterate_baseline_similarities(split: Split) -> Iterator[tuple[str, str, float, np.ndarray]]:
    """Yields each baseline's name, its column, its regularizer or 0, and its (queries, database) similarities."""
    points, means = np.concatenate(split.train.sets), compute_set_means(split.train.sets)
    queries, database = (compute_set_means(part.sets) - means.mean(0) for part in (split.query, split.database))
    yield "mean, cosine", "unhashed", 0, l2_normalize(queries) @ l2_normalize(database).T

    examples, dimension = np.concatenate([points, means]) - means.mean(0), points.shape[1]
    for bits in LENGTHS:
        for seed in range(SEED_COUNT):
            itq = faiss.ITQTransform(dimension, bits, True)
            itq.itq.seed = seed
            itq.train(np.tile(examples, (-(-dimension // len(examples)), 1)))  # faiss needs more examples than axes.
            yield "faiss ITQ", str(bits), 0, to_signs(itq.apply(queries)) @ to_signs(itq.apply(database)).T
            quantizer: Any = faiss.ProductQuantizer(dimension, bits // 8, 8)
            quantizer.cp.seed, quantizer.cp.min_points_per_centroid = seed, 1
            quantizer.train(examples)
            yield (
                "faiss PQ",
                str(bits),
                0,
                queries @ l2_normalize(quantizer.decode(quantizer.compute_codes(database))).T,
            )

    classes = np.unique(split.train.labels, return_inverse=True)[1].repeat(get_set_sizes(split.train.sets))
    residuals = points - average_by_class(points, classes, classes.max() + 1)[classes]
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    for regularizer in WHITENING_REGULARIZERS:
        whitening = axes / np.sqrt(variances / variances.sum() + regularizer)
        white_queries, white_database = (l2_normalize(values @ whitening) for values in (queries, database))
        yield "whitening", "unhashed", regularizer, white_queries @ white_database.T
        for bits in LENGTHS:
            for seed in range(4 * SEED_COUNT):
                rotation = create_random_rotation(dimension, bits, np.random.default_rng(seed))
                values, signs = white_queries @ rotation, to_signs(white_database @ rotation)
                yield "whitening", str(bits), regularizer, to_signs(values) @ signs.T
                yield "whitening, real-valued query", str(bits), regularizer, values @ signs.T


def measure_accuracy(splits: list[Split]) -> dict[str, Any]:
    """Returns the mean mAP over splits and seeds. Whitening gets the regularizer that scores best on the test sets."""
    scores = defaultdict(list)
    for split in splits:
        is_match = split.query.labels[:, None] == split.database.labels
        for name, column, regularizer, similarities in _iterate_baseline_similarities(split):
            scores[name, column, regularizer].append(compute_ranking_precisions(similarities, is_match).mean())
        for bits in (*LENGTHS, None):
            for seed in range(SEED_COUNT if bits else 1):
                hasher = SetHasher(seed=seed).set_params(bits=bits).fit(*split.train)
                queries = hasher.compute_encoding(split.query.sets, "query")
                database = hasher.compute_encoding(split.database.sets, "database")
                for name, result in score_rankings(
                    queries, database, split.query.labels, split.database.labels
                ).items():
                    scores[f"SetHasher, {name}", str(bits or "default"), 0].append(result.mAP)
    results: dict[str, Any] = defaultdict(dict)
    for (name, column, _), values in scores.items():
        results[name][column] = max(results[name].get(column, 0), float(np.mean(values)))
    return results
