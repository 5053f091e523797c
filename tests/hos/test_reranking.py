import numpy as np
import pytest

from hos_jax import InputError
from hos_jax.scoring import reranking
from hos_jax.scoring.reranking import affinity_inference, rerank
from tests.hos.equations import l2_normalize

RNG = np.random.default_rng(0)
IMAGES = l2_normalize(RNG.standard_normal((10, 16))[np.arange(90) % 10] + RNG.standard_normal((90, 16))).astype(
    np.float32
)
QUERIES, GALLERY = IMAGES[:30], IMAGES[30:]


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(reranking, "_BLOCK_SIZE", 1000)


def test_k_reciprocal_matches_set_based_reference():
    distances = 2 - 2 * IMAGES.astype(float) @ IMAGES.T
    distances /= distances.max(1, keepdims=True)
    order = np.argsort(distances)

    def find_reciprocal_neighbours(image, k):
        return {other for other in order[image, : k + 1] if image in order[other, : k + 1]}

    encodings = np.zeros_like(distances)
    for image in range(90):
        neighbours = find_reciprocal_neighbours(image, 20)
        half_sets = [find_reciprocal_neighbours(member, 10) for member in neighbours]
        members = list(
            neighbours.union(
                *(half_set for half_set in half_sets if len(half_set & neighbours) > 2 / 3 * len(half_set))
            )
        )
        encodings[image, members] = np.exp(-distances[image, members]) / np.exp(-distances[image, members]).sum()
    encodings = encodings[order[:, :6]].mean(1)
    jaccard = 1 - np.minimum(encodings[:30, None], encodings[30:]).sum(-1) / np.maximum(
        encodings[:30, None], encodings[30:]
    ).sum(-1)
    np.testing.assert_allclose(
        rerank(QUERIES, GALLERY, "k-reciprocal"), 0.7 * jaccard + 0.3 * distances[:30, 30:], atol=1e-5
    )


def test_aim_matches_dense_reference_and_ignores_other_queries():
    def keep_top_five(similarity):
        return similarity * (similarity >= np.sort(similarity)[:, -5:-4])

    gallery_similarity = GALLERY @ GALLERY.T
    affinities = l2_normalize(keep_top_five(gallery_similarity)[np.argsort(-gallery_similarity)[:, :2]].mean(1))
    expected = 2 - QUERIES @ GALLERY.T - l2_normalize(keep_top_five(QUERIES @ GALLERY.T)) @ affinities.T
    np.testing.assert_allclose(affinity_inference(QUERIES, GALLERY, 5, 2), expected, atol=1e-5)
    np.testing.assert_allclose(affinity_inference(QUERIES[:1], GALLERY, 5, 2), expected[:1], atol=1e-5)


@pytest.mark.parametrize("method", reranking.METHODS)
def test_rerank_accepts_degenerate_gallery_and_refuses_oversized_one(method):
    assert rerank(IMAGES[:1], IMAGES[:3], method).argmin() == 0
    assert np.isfinite(rerank(IMAGES[[0] * 30], IMAGES[[0] * 30], method)).all()
    with pytest.raises(InputError, match=r"12,000 queries x 80,000.*3\.8 GB"):
        rerank(np.zeros((12_000, 1)), np.zeros((80_000, 1)), method)
