from itertools import permutations

import numpy as np
import pytest

from ish_jax import score


@pytest.mark.parametrize("seed", range(5))
def test_scores_are_the_means_over_every_order_of_the_database(seed):
    rng = np.random.default_rng(seed)
    queries, database = rng.random((2, 3)) < 0.5, rng.random((6, 3)) < 0.5
    labels = rng.permutation([0, 0, 0, 1, 1, 2])
    average_precisions, precisions, recalls, near = [], [], [], []
    for label, query in enumerate(queries):
        distances = (database != query).sum(1)
        near.append(np.mean(labels[distances <= 1] == label) if np.any(distances <= 1) else 0)
        for order in map(np.array, permutations(range(6))):
            hits = labels[order[np.argsort(distances[order], kind="stable")]] == label
            precisions.append(hits.cumsum() / np.arange(1, 7))
            recalls.append(hits.cumsum() / hits.sum())
            average_precisions.append(precisions[-1][hits].mean())

    scores = score(queries, database, [0, 1], labels, radius=1)
    assert scores.mAP == pytest.approx(np.mean(average_precisions))
    assert scores.precision_within_radius == pytest.approx(np.mean(near))
    np.testing.assert_allclose(scores.precision, np.mean(precisions, axis=0))
    np.testing.assert_allclose(scores.recall, np.mean(recalls, axis=0))


def test_constant_codes_score_chance_on_a_database_sorted_by_label():
    assert score(np.ones((1, 8)), np.ones((1000, 8)), [0], np.arange(1000) // 100).mAP == pytest.approx(0.1, abs=0.01)


def test_queries_without_a_match_are_left_out():
    codes = np.eye(2)
    assert score(codes, codes, ["a", "z"], ["a", "b"]).mAP == 1
    with pytest.raises(ValueError, match="No query has a label"):
        score(codes, codes, ["y", "z"], ["a", "b"])


@pytest.mark.parametrize(
    "codes",
    [np.packbits(np.eye(16, dtype=bool), axis=1), 0.3 * np.eye(16), np.nan * np.eye(16), np.eye(16) - np.eye(16)[::-1]],
)
def test_score_rejects_packed_real_and_nan_codes(codes):
    with pytest.raises(ValueError, match="query_codes must be booleans"):
        score(codes, codes, range(16), range(16))


def test_score_matches_labels_by_value_and_counts_queries():
    codes = np.eye(2)
    scores = score(codes, codes, np.array(["Zoe\u0308", "absent"], object), ["Zo\u00eb", "b"])
    assert (scores.mAP, scores.query_count, scores.unmatched_query_count, scores.class_count) == (1, 1, 1, 2)
    with pytest.raises(ValueError, match=r"database_labels\[0\] is nan"):
        score(codes, codes, [0, 1], np.array([np.nan, 1]))
    with pytest.raises(ValueError, match="all numbers or all strings"):
        score(codes, codes, [0, 1], ["0", "1"])
