"""The re-rank, approximate search, and the scores of rankings."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from ish_jax import CodeIndex, SetHasher, SetIndex, score
from ish_jax.evaluation.rankings import score_rankings
from tests.ish.support import create_blobs

QUERIES, DATABASE = (create_blobs(count, count, classes=30, first_class=50, noise=1.5) for count in (30, 90))


@pytest.fixture(scope="module")
def hasher():
    return SetHasher(16).fit(create_blobs(30, 0, classes=30)[0])


def create_index(hasher, **options):
    index = SetIndex(hasher, **options)
    index.add(DATABASE[0], range(90))
    return index


def test_rerank_equals_brute_force_after_removing_and_loading(hasher, tmp_path):
    index = create_index(hasher)
    index.code_index.remove(range(10))
    index.save(tmp_path / "index")
    index = SetIndex.load(tmp_path / "index", hasher)
    index.add(DATABASE[0][:10], range(10))
    similarities = hasher.embed(QUERIES[0]) @ hasher.embed(DATABASE[0]).T
    for expected, matches in zip(similarities, index.search(QUERIES[0], 5), strict=True):
        np.testing.assert_allclose(matches.similarities, np.sort(expected)[:-6:-1], atol=1e-3)
        np.testing.assert_allclose(matches.similarities, expected[matches.ids], atol=1e-3)


def test_rerank_is_limited_to_the_shortlist(hasher):
    index = create_index(hasher)
    nearest = index.code_index.search(hasher.encode(QUERIES[0], "query"), 7)
    assert [sorted(item.ids) for item in index.search(QUERIES[0], 7, 3)] == [sorted(item.ids) for item in nearest]
    assert [(item.ids, item.similarities) for item in index.search(QUERIES[0], 7, 0)] == [
        (ids, None) for ids, _ in nearest
    ]


def test_ranking_scores_match_the_index_and_improve_on_hamming_distance(hasher):
    queries, database = hasher.compute_encoding(QUERIES[0], "query"), hasher.compute_encoding(DATABASE[0], "database")
    scores = score_rankings(queries, database, QUERIES[1], DATABASE[1])
    assert scores["hamming"].mAP == pytest.approx(score(queries.codes, database.codes, QUERIES[1], DATABASE[1]).mAP)
    assert scores["hamming"].mAP + 0.02 < scores["codes_only"].mAP < scores["reranked"].mAP - 0.02
    for name, codes_only in ("reranked", False), ("codes_only", True):
        index = create_index(hasher, codes_only=codes_only)
        assert (index.code_index.embeddings is None) == codes_only
        precisions = [
            average_precision_score(DATABASE[1][matches.ids] == label, matches.similarities)
            for label, matches in zip(QUERIES[1], index.search(QUERIES[0], 90), strict=True)
        ]
        assert scores[name].mAP == pytest.approx(np.mean(precisions), abs=0.005)


def test_index_rejects_a_refitted_hasher_and_missing_embeddings(hasher):
    other = SetHasher.from_bytes(hasher.to_bytes())
    index = create_index(other)
    with pytest.raises(ValueError, match="holds an embedding for each code"):
        index.code_index.add(np.zeros((1, 16)), ["new"])
    other.fit(QUERIES[0])
    with pytest.raises(ValueError, match="fitted again"):
        index.search(QUERIES[0])
    assert len(index) == 90


def test_clustered_index_reaches_its_recall_after_changes_and_loading(tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.normal(size=(6100, 10)) @ rng.normal(size=(10, 100)) > 0
    index, queries = CodeIndex(100), codes[6000:]
    index.add(codes[:5000], range(5000))
    assert index.build_clusters() < 0.3
    index.remove(range(500))
    index.add(codes[5000:6000], range(5000, 6000))
    index.save(tmp_path / "index")
    loaded = CodeIndex.load(tmp_path / "index")
    approximate, exact = loaded.search(queries), loaded.search(queries, exact=True)
    assert [matches.ids for matches in approximate] == [index.search(query[None])[0].ids for query in queries]
    assert 0.95 < np.mean([a.distances <= b.distances[-1] for a, b in zip(approximate, exact, strict=True)]) < 1
    for query, matches in zip(queries, approximate, strict=True):
        assert (codes[matches.ids] != query).sum(1).tolist() == matches.distances.tolist()
    assert len(loaded.search(queries[:1], 5000)[0].ids) == 5000


@pytest.mark.parametrize("count", [1, 5, 130])
def test_small_index_can_be_clustered_and_emptied(count):
    index, codes = CodeIndex(12), np.random.default_rng(0).random((count, 12)) < 0.5
    index.add(codes, range(count))
    index.build_clusters()
    assert index.search(codes[:1], 1)[0].ids == [0]
    index.remove(range(count))
    assert index.search(codes[:1])[0].ids == []
