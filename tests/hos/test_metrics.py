"""`hos_jax.score` against the authors' evaluator and against exhaustive enumeration of ties."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hos_jax import InputError, score
from hos_jax.scoring import metrics
from tests.hos.support import ROOT

PROTOCOLS = ["regdb", "sysu", "llcm"]
ARGUMENT_NAMES = ["distances", "query_ids", "gallery_ids", "query_cameras", "gallery_cameras"]


def load_reference_case(protocol):
    """Returns the arguments of `score` and the flattened scores that the authors' evaluator gave for them."""
    with np.load(ROOT / "tests/hos/reference/metrics.npz") as stored:
        expected = np.hstack([stored[f"{protocol}/{name}"] for name in ("cmc", "mAP", "mINP")])
        return [stored[f"{protocol}/{name}"] for name in ARGUMENT_NAMES], expected


def flatten_scores(scores):
    return np.hstack([scores.cmc, scores.mAP, scores.mINP])


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("label_types", [(int,), (float,), (str,), (object,), (str, object)])
def test_scores_match_authors_evaluator_for_each_label_dtype(protocol, label_types):
    (distances, *labels), expected = load_reference_case(protocol)
    original_distances = distances.copy()
    for label_type in label_types:
        labels = [column.astype(label_type) for column in labels]
    np.testing.assert_allclose(flatten_scores(score(distances, *labels, protocol)), expected, atol=1e-6, rtol=0)
    np.testing.assert_array_equal(distances, original_distances)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_scores_do_not_depend_on_chunk_size(protocol, monkeypatch):
    arguments, expected = load_reference_case(protocol)
    monkeypatch.setattr(metrics, "_CHUNK_SIZE", 1)
    np.testing.assert_allclose(flatten_scores(score(*arguments, protocol)), expected, atol=1e-6, rtol=0)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 3)), min_size=1, max_size=6),
    st.sampled_from(PROTOCOLS),
)
def test_ties_give_mean_over_all_orders(gallery, protocol):
    """Each gallery image is (distance, identity, camera). The query has identity 0 and camera 3."""
    excluded = {"regdb": [], "sysu": [(0, 2), (1, 2), (2, 2)], "llcm": [(0, 3)]}[protocol]
    valid_images = [image for image in gallery if image[1:] not in excluded]
    assume(any(identity == 0 for _, identity, _ in valid_images))
    outcomes = []
    for order in itertools.permutations(valid_images):
        ranked_ids = [identity for _, identity, _ in sorted(order, key=lambda image: image[0])]
        match_ranks = 1 + np.flatnonzero(np.array(ranked_ids) == 0)
        first_match_index = (ranked_ids if protocol == "regdb" else list(dict.fromkeys(ranked_ids))).index(0)
        precision = np.arange(1, len(match_ranks) + 1) / match_ranks
        outcomes.append([*(np.arange(20) >= first_match_index), precision.mean(), precision[-1]])
    distances, identities, cameras = zip(*gallery, strict=True)
    actual = flatten_scores(score([distances], [0], identities, [3], cameras, protocol))
    np.testing.assert_allclose(actual, np.mean(outcomes, 0), atol=1e-9)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_scores_with_ties_do_not_depend_on_gallery_order(protocol):
    (distances, query_ids, gallery_ids, query_cameras, gallery_cameras), _ = load_reference_case(protocol)
    first, second = (
        score(
            distances.round(1)[:, order], query_ids, gallery_ids[order], query_cameras, gallery_cameras[order], protocol
        )
        for order in (np.argsort(gallery_ids), np.random.default_rng(0).permutation(len(gallery_ids)))
    )
    np.testing.assert_allclose(flatten_scores(first), flatten_scores(second), atol=1e-12)


def test_constant_distances_score_at_chance():
    scores = score(np.zeros((50, 500)), np.arange(50), np.arange(500) // 10, np.full(50, 6), np.ones(500), "sysu")
    np.testing.assert_allclose(scores.cmc, np.arange(1, 21) / 50)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("label_type", [int, float, str])
def test_identity_minus_one_matches_nothing_and_each_distractor_takes_a_rank(protocol, label_type):
    query_ids, gallery_ids = (np.array(ids).astype(label_type) for ids in ([5, -1, 7], [-1, -1, 5, 6]))
    scores = score(np.tile([0.1, 0.2, 0.3, 0.4], (3, 1)), query_ids, gallery_ids, [6] * 3, [1] * 4, protocol)
    assert scores.cmc[:3].tolist() == [0, 0, 1]
    assert scores.mAP == pytest.approx(1 / 3)
    assert (scores.identity_count, scores.query_count, scores.unmatched_query_count, scores.gallery_size) == (
        3,
        1,
        2,
        4,
    )


def test_unicode_forms_of_one_name_are_one_identity():
    assert score([[0.1, 0.2]], ["Zo\u00eb"], ["Zoe\u0308", "Max"]).rank1 == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1.0, np.nan]], [0], [0, 1]), "NaN"),
        (([["1.0"]], [0], [0]), "real numbers"),
        (([[1.0, 2.0]], [0, 1], [0]), r"shape \(1, 2\)"),
        (([[1.0]], ["007"], ["7"]), "No query has a match"),
        (([[1.0]], [-1], [-1]), "No query has a match"),
        ((np.zeros((1, 0)), [0], []), "No query has a match"),
        ((np.zeros((0, 1)), [], [0]), "No query has a match"),
        (([[1.0, 2.0]], [np.nan], [np.nan, 1]), r"query_ids\[0\] is nan"),
        (([[1.0, 2.0]], ["a"], ["a", np.nan]), r"gallery_ids\[1\] is nan"),
        (([[1.0, 2.0]], ["a"], np.array(["a", None], object)), r"gallery_ids\[1\] is None"),
        (([[1.0, 2.0]], [1], np.array([1, "1"], object)), "all numbers or all strings"),
        (([[1.0]], [0], [0], [1], [1]), "without a protocol"),
        (([[1.0]], [0], [0], None, None, "sysu"), "requires query_cameras"),
        (([[1.0]], [0], [0], [np.nan], [1], "llcm"), r"query_cameras\[0\] is nan"),
        (([[1.0]], [0], [0], [2], [0], "sysu"), "numbered 1 to 6"),
        (([[1.0]], [0], [0], [1], [2], "market"), "Unknown protocol"),
    ],
)
def test_invalid_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        score(*arguments)
