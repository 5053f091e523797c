"""The default learner on seen, unseen and imbalanced classes."""

import numpy as np
import pytest
from sklearn.base import clone

from ish_jax import CodeIndex, SetHasher
from ish_jax.data.sets import standardize_sets
from ish_jax.retrieval.metrics import compute_hamming_distances
from tests.ish.support import compute_map, create_blobs


@pytest.fixture(scope="module")
def hasher():
    return SetHasher(48).fit(*create_blobs(64, 0, classes=8))


def test_default_retrieves_seen_and_unseen_classes(hasher):
    seen = (create_blobs(count, count, classes=8) for count in (40, 80))
    unseen = (create_blobs(count, count, classes=10, first_class=50) for count in (40, 80))
    assert compute_map(hasher, *seen) > 0.98
    assert compute_map(hasher, *unseen) > 0.8


@pytest.mark.parametrize("first_class", [0, 50], ids=["seen", "unseen"])
def test_indexed_set_is_its_own_nearest_match(hasher, first_class):
    sets, _ = create_blobs(200, 1, classes=8, first_class=first_class)
    index = CodeIndex(hasher.bits)
    index.add(hasher.encode(sets, "database"), range(200))
    nearest_ids = [matches.ids[0] for matches in index.search(hasher.encode(sets, "query"), 1)]
    assert np.mean(nearest_ids == np.arange(200)) > 0.9


def test_codes_and_embeddings_order_sets_within_a_class(hasher):
    sets, _ = create_blobs(40, 1, classes=1, sizes=(8, 8))
    subsets = [points[1:] for points in sets]
    distances = compute_hamming_distances(hasher.encode(subsets, "query"), hasher.encode(sets, "database"))
    assert distances.diagonal().mean() < 0.6 * distances.mean()
    assert np.mean((hasher.embed(subsets) @ hasher.embed(sets).T).argmax(1) == np.arange(40)) > 0.9


@pytest.mark.parametrize("size", [1, 6])
def test_classes_with_one_set_are_learned_beside_a_large_class(size):
    def create_sets(count, seed, classes):
        return create_blobs(count, seed, classes=classes, sizes=(size, size), noise=0.2)

    for seed in range(6):
        majority, others = create_sets(29, seed, 1), create_sets(6, 10 + seed, 6)
        hasher = SetHasher(seed=seed).fit(majority[0] + others[0], [*majority[1], *others[1]])
        assert compute_map(hasher, create_sets(24, 20, 6), create_sets(48, 21, 6)) > 0.99


def create_fine_grained_sets(classes, seed):
    """Classes that lie in six clusters, and differ little within a cluster."""
    rng = np.random.default_rng(0)
    centers = 1.2 * rng.normal(size=(6, 64))[np.arange(160) % 6] + 0.35 * rng.normal(size=(160, 64))
    rng = np.random.default_rng(seed)
    return centers[classes, None] + 0.4 * rng.normal(size=(len(classes), 5, 64)), classes


@pytest.mark.parametrize("class_count", [20, 50])
def test_fine_grained_classes_are_separated(class_count):
    hasher = SetHasher(48, unseen_classes=True).fit(*create_fine_grained_sets(np.arange(class_count).repeat(3), 1))
    assert compute_map(hasher, *(create_fine_grained_sets(np.arange(60, 160), seed) for seed in (2, 3))) > 0.8


def test_hasher_without_stored_points_holds_no_training_vector(tmp_path):
    sets, classes = create_fine_grained_sets(np.arange(30).repeat(3), 1)
    hasher = SetHasher(unseen_classes=True, store_points=False).fit(sets, classes)
    assert not hasher.holds_training_points
    assert compute_map(hasher, *(create_fine_grained_sets(np.arange(60, 160), seed) for seed in (2, 3))) > 0.7
    hasher.save(tmp_path / "model.npz")
    stored = np.load(tmp_path / "model.npz")
    assert {name for name in stored if stored[name].ndim == 2 and stored[name].size} == {"projection", "rotation"}
    training_vectors = np.concatenate([*sets, sets.mean(1)]) - stored["input_centre"]
    correlations = np.corrcoef(training_vectors, stored["projection"].T)[
        : len(training_vectors), len(training_vectors) :
    ]
    assert np.abs(correlations).max() < 0.9


def test_sets_of_no_training_class_get_the_codes_of_the_embedder():
    hasher = SetHasher(48).fit(*create_blobs(96, 0, classes=8, sizes=(12, 12)))
    assert hasher.encoder.gamma_g > 0
    assert set(hasher.validation_scores) == {"seen_classes", "unseen_classes"}

    def compute_member_fraction(sets):
        sets = standardize_sets(sets, hasher._center, hasher._scale)
        codes, embedder_codes = (
            encoder.encode(sets, "query").codes for encoder in (hasher.encoder, hasher.encoder.embedder)
        )
        return np.mean((codes != embedder_codes).any(1))

    members = np.stack(create_blobs(80, 1, classes=8, sizes=(12, 12))[0])
    mixtures = members.reshape(10, 8, 12, -1).swapaxes(1, 2).reshape(60, 16, -1)
    assert compute_member_fraction(members) > 0.9
    assert compute_member_fraction(mixtures) < 0.2


def test_codes_stay_distinct_on_hard_data():
    hasher = SetHasher(48).fit(*create_blobs(96, 0, classes=8, noise=3.0))
    codes = hasher.encode(create_blobs(400, 1, classes=8, noise=3.0)[0], "database")
    assert len(np.unique(codes, axis=0)) > 0.95 * len(codes)


def test_fit_without_labels_ignores_variation_within_sets():
    def create_sets(count, seed, first_class):
        sets, labels = create_blobs(count, seed, classes=30, first_class=first_class, noise=0.3)
        rng = np.random.default_rng(seed)
        return [points + 12 * rng.normal(size=(len(points), 2)) @ np.eye(12)[:2] for points in sets], labels

    hasher = SetHasher(64).fit(create_sets(30, 0, 0)[0])
    assert not hasher.holds_training_points
    assert compute_map(hasher, create_sets(30, 1, 50), create_sets(60, 2, 50)) > 0.9


def test_selected_code_length_follows_difficulty_and_is_not_a_parameter():
    easy, hard = (
        SetHasher().fit(
            *create_blobs(60, 0, classes=30, noise=noise),
        )
        for noise in (0.05, 1.0)
    )
    assert easy.bits < hard.bits == hard.encode(create_blobs(1, 0)[0], "query").shape[1]
    loaded = SetHasher.from_bytes(hard.to_bytes())
    assert (loaded.bits, loaded.validation_scores) == (hard.bits, hard.validation_scores)
    assert loaded.get_params()["bits"] is clone(hard).bits is None


def test_axis_that_splits_classes_into_two_groups_does_not_dominate():
    def create_grouped_blobs(*arguments, **options):
        sets, labels = create_blobs(*arguments, **options)
        offsets = 10.0 * (labels % 2)[:, None] * np.eye(sets[0].shape[1])[0]
        return [points + offset for points, offset in zip(sets, offsets, strict=True)], labels

    hasher = SetHasher(64).fit(*create_grouped_blobs(96, 0, classes=24))
    sets, labels = create_grouped_blobs(40, 1, classes=20, first_class=50)
    embeddings, codes = hasher.embed(sets), hasher.encode(sets, "database")
    is_same_group = (labels[:, None] != labels) & (labels[:, None] % 2 == labels % 2)
    assert (embeddings @ embeddings.T)[is_same_group].mean() < 0.4
    assert (codes[:, None] != codes).mean(2)[is_same_group].mean() > 0.35
