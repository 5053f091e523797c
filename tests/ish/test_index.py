import numpy as np
import pytest

from ish_jax import CodeIndex


def create_random_codes(count, bits, seed):
    return np.random.default_rng(seed).random((count, bits)) < 0.5


@pytest.mark.parametrize("bits", [1, 12, 48, 100, 256])
def test_results_equal_brute_force_after_adding_removing_and_loading(bits, tmp_path):
    codes, queries = create_random_codes(60, bits, 0), create_random_codes(5, bits, 1)
    ids = [f"{n:03}" if n % 2 else n for n in range(60)]
    index = CodeIndex(bits, model="abc")
    index.add(codes[:30], ids[:30])
    index.add(np.where(codes[30:], 1, -1), ids[30:])
    index.remove(ids[10:20])
    index.save(tmp_path / "index")
    index = CodeIndex.load(tmp_path / "index")
    index.add(codes[10:15], ids[10:15])

    kept = [*range(10), *range(20, 60), *range(10, 15)]
    assert (len(index), index.model, index.ids) == (55, "abc", [ids[position] for position in kept])
    for query, top, near in zip(queries, index.search(queries, 7), index.within(queries, bits // 2), strict=True):
        distances = (codes[kept] != query).sum(1)
        ranked = [ids[kept[position]] for position in np.argsort(distances, kind="stable")]
        assert top.ids == ranked[:7]
        assert top.distances.tolist() == sorted(distances)[:7]
        assert near.ids == ranked[: np.sum(distances <= bits // 2)]


def test_short_and_empty_results_are_not_padded(tmp_path):
    CodeIndex(12).save(tmp_path / "index")
    index, codes = CodeIndex.load(tmp_path / "index"), create_random_codes(2, 12, 0)
    assert [actual.ids for actual in index.search(codes) + index.within(codes)] == 4 * [[]]
    index.add(codes, np.array([5, 6]))
    assert index.search(codes, k=10)[1].ids == [6, 5]
    assert index.search(codes[:0]) == index.within(codes[:0]) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index, codes: index.add(codes, ["c", "a"]), "'a' is already in the index"),
        (lambda index, codes: index.add(codes, ["c", "c"]), "'c' is given more than once"),
        (lambda index, codes: index.add(codes, ["c"]), "1 ids for 2 codes"),
        (lambda index, codes: index.add(codes, [1.5, 2.5]), "strings or integers"),
        (lambda index, codes: index.add(codes[:, :8], ["c", "d"]), r"shape \(n, 12\)"),
        (lambda index, codes: index.add(codes * 0.3, ["c", "d"]), "must be booleans"),
        (lambda index, codes: index.remove(["a", "z"]), "'z' is not in the index"),
        (lambda index, codes: index.remove("ab"), "must be a list"),
        (lambda index, codes: index.search(codes, 0), "k must be"),
        (lambda index, codes: index.within(codes, -1), "radius must be"),
    ],
)
def test_rejected_call_leaves_index_unchanged(call, message):
    index, codes = CodeIndex(12), create_random_codes(2, 12, 0)
    index.add(codes, ["a", "b"])
    with pytest.raises(ValueError, match=message):
        call(index, codes)
    assert [actual.ids for actual in index.search(codes)] == [["a", "b"], ["b", "a"]]
