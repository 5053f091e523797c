"""Ten galleries of the size of SYSU-MM01's multi-shot protocol, scored by `hos_jax.score` and by a per-query loop."""

from collections.abc import Callable

import numpy as np

import hos_jax

QUERY_COUNT, GALLERY_SIZE, IDENTITY_COUNT, SHOT_COUNT = 3803, 3010, 96, 10


def score_per_query(
    distances: np.ndarray,
    query_ids: np.ndarray,
    gallery_ids: np.ndarray,
    query_cameras: np.ndarray,
    gallery_cameras: np.ndarray,
) -> np.ndarray:
    """Returns Rank-1, mAP and mINP under SYSU-MM01's rules. The arguments are those of `hos_jax.score`."""
    scores = []
    for order, identity, camera in zip(np.argsort(distances), query_ids, query_cameras, strict=True):
        ranked_ids = gallery_ids[order][~((camera == 3) & (gallery_cameras[order] == 2))]
        match_ranks = 1 + np.flatnonzero(ranked_ids == identity)
        if len(match_ranks):
            distinct_ids = ranked_ids[np.sort(np.unique(ranked_ids, return_index=True)[1])]
            precision = np.arange(1, len(match_ranks) + 1) / match_ranks
            scores.append([(distinct_ids == identity).cumsum()[0], precision.mean(), precision[-1]])
    return np.mean(scores, 0)


def create_implementations(gallery_count: int = 10) -> dict[str, Callable[[], object]]:
    """Checks that both scorers agree, and returns a call of each on `gallery_count` random distance matrices."""
    rng = np.random.default_rng(0)
    identity_camera_pairs = rng.permutation(IDENTITY_COUNT * 4)[: GALLERY_SIZE // SHOT_COUNT].repeat(SHOT_COUNT)
    query_ids, gallery_ids = rng.integers(IDENTITY_COUNT, size=QUERY_COUNT), identity_camera_pairs // 4
    labels = query_ids, gallery_ids, rng.choice([3, 6], QUERY_COUNT), np.take([1, 2, 4, 5], identity_camera_pairs % 4)
    match_offset = np.float32(3) * (query_ids[:, None] == gallery_ids)  # gives about the mAP of a trained model
    matrices = [rng.standard_normal(match_offset.shape, np.float32) - match_offset for _ in range(gallery_count)]
    scores = hos_jax.score(matrices[0], *labels, "sysu")
    expected = score_per_query(matrices[0], *labels)
    np.testing.assert_allclose([scores.rank1, scores.mAP, scores.mINP], expected, atol=1e-4)
    return {
        "ours": lambda: [hos_jax.score(matrix, *labels, "sysu") for matrix in matrices],
        "loop": lambda: [score_per_query(matrix, *labels) for matrix in matrices],
    }
