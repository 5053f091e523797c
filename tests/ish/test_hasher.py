import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.metrics import average_precision_score
from threadpoolctl import threadpool_info, threadpool_limits

from ish_jax import CodeIndex, SetHasher, SetIndex
from ish_jax.io.archive import serialize_archive
from ish_jax.io.errors import InputError
from tests.ish.support import DIMENSION, LEARNERS, compute_map, create_blobs

STORED = Path(__file__).parent / "stored"
TRAIN, QUERIES, DATABASE = create_blobs(32, 0), create_blobs(20, 1), create_blobs(40, 2)
# Chance is 0.25. Four classes allow three balanced bits, so the paper's learner has no redundancy to correct errors.
MIN_MAP = {"auto": 0.9, "unseen": 0.9, "paper": 0.7}
each_learner = pytest.mark.parametrize("learner", LEARNERS)


def create_hasher(learner, bits=16):
    return SetHasher(bits, **LEARNERS[learner])


@cache
def get_fitted_hasher(learner):
    return create_hasher(learner).fit(*TRAIN)


@each_learner
def test_codes_retrieve_the_class(learner):
    codes = get_fitted_hasher(learner).encode(QUERIES[0], side="query")
    assert (codes.shape, codes.dtype) == ((20, 16), bool)
    assert compute_map(get_fitted_hasher(learner), QUERIES, DATABASE) > MIN_MAP[learner]


@each_learner
def test_codes_are_invariant_to_scale_offset_and_label_type(learner):
    def rescale(sets):
        return [1e-6 * points + 0.01 for points in sets]

    other = create_hasher(learner).fit(rescale(TRAIN[0]), [f"00{label}" for label in TRAIN[1]])
    expected = get_fitted_hasher(learner).encode(DATABASE[0], "database")
    np.testing.assert_array_equal(other.encode(rescale(DATABASE[0]), "database"), expected)


@each_learner
def test_code_is_independent_of_batch_and_point_order(learner, monkeypatch):
    together = get_fitted_hasher(learner).encode(DATABASE[0], "database")
    np.testing.assert_array_equal(get_fitted_hasher(learner).encode([DATABASE[0][7][::-1]], "database"), together[7:8])
    monkeypatch.setattr("ish_jax.learners.hasher._VALUES_PER_CHUNK", 25_000)
    np.testing.assert_array_equal(get_fitted_hasher(learner).encode(DATABASE[0], "database"), together)
    assert get_fitted_hasher(learner).encode([], "query").shape == (0, 16)


@each_learner
@pytest.mark.parametrize("kind", ["one point", "identical points", "one huge set"])
def test_degenerate_and_large_sets_are_retrieved(learner, kind):
    def create_unusual_sets(count, seed):
        sets, labels = create_blobs(count, seed, noise=0.3)
        if kind == "one huge set":
            return [create_blobs(1, seed, sizes=(700, 700), noise=0.3)[0][0], *sets[1:]], labels
        return [np.repeat(points[:1], 1 if kind == "one point" else 6, axis=0) for points in sets], labels

    assert (
        compute_map(
            create_hasher(learner).fit(*create_unusual_sets(32, 0)),
            create_unusual_sets(20, 1),
            create_unusual_sets(40, 2),
        )
        > MIN_MAP[learner]
    )


@each_learner
def test_fit_is_robust_to_one_corrupt_set(learner):
    hasher = create_hasher(learner).fit([1e9 * TRAIN[0][0], *TRAIN[0][1:]], TRAIN[1])
    assert compute_map(hasher, QUERIES, DATABASE) > MIN_MAP[learner]


@each_learner
def test_more_bits_than_sets_with_one_set_for_each_class(learner):
    hasher = create_hasher(learner, bits=64).fit(*create_blobs(4, 0, noise=0.3))
    assert compute_map(hasher, create_blobs(20, 1, noise=0.3), create_blobs(40, 2, noise=0.3)) > MIN_MAP[learner]


@each_learner
def test_still_images_as_the_q_side_and_as_queries(learner):
    stills = create_blobs(18, 3, sizes=(1, 1), noise=0.5)
    hasher = create_hasher(learner).fit(*TRAIN, *stills)
    assert compute_map(hasher, create_blobs(20, 4, sizes=(1, 1), noise=0.5), DATABASE) > MIN_MAP[learner]


def test_paper_encoders_are_specific_to_their_side():
    def negate(sets, labels):
        return [-points for points in sets], labels

    hasher = create_hasher("paper").fit(*TRAIN, *negate(*create_blobs(24, 3)))
    assert hasher.encoder.converged
    assert compute_map(hasher, negate(*QUERIES), DATABASE) > 0.9
    assert compute_map(hasher, QUERIES, DATABASE) < 0.4


def test_default_selects_the_statistical_kernel_when_only_covariances_differ():
    def create_anisotropic_sets(count, seed):
        rng, labels = np.random.default_rng(seed), np.arange(count) % 4
        axes = np.eye(DIMENSION)[labels]
        noise = rng.normal(size=(count, 8, DIMENSION))
        return 5 * rng.normal(size=(count, 1, DIMENSION)) + noise * (0.1 + axes[:, None]), labels

    hasher = create_hasher("auto").fit(*create_anisotropic_sets(48, 0))
    assert len(hasher.encoder.classifier.anchor_sizes) == 48
    assert compute_map(hasher, create_anisotropic_sets(20, 1), create_anisotropic_sets(40, 2)) > 0.9
    assert len(SetHasher(16).fit(*create_blobs(96, 0, classes=8)).encoder.classifier.anchor_sizes) == 0


def test_unseen_classes_are_separated_despite_within_class_variation():
    def create_sets_with_lighting(count, seed, first_class):
        sets, labels = create_blobs(count, seed, classes=20, first_class=first_class, noise=0.5)
        lighting = np.random.default_rng(seed).normal(size=(count, 2)) @ (6 * np.eye(DIMENSION)[:2])
        return [points + light for points, light in zip(sets, lighting, strict=True)], labels

    train, queries, database = (
        create_sets_with_lighting(80, 0, 0),
        create_sets_with_lighting(40, 1, 50),
        create_sets_with_lighting(80, 2, 50),
    )
    unseen, default = (
        compute_map(create_hasher(name, 64).fit(*train), queries, database) for name in ("unseen", "auto")
    )
    assert min(unseen, default) > 0.7


def test_codes_of_unseen_classes_approach_exact_search():
    queries, database = (create_blobs(count, count, classes=40, first_class=60) for count in (40, 80))
    hasher = create_hasher("unseen", 256).fit(*create_blobs(120, 0, classes=60))
    means = [np.stack([points.mean(0) for points in sets]) for sets, _ in (queries, database)]
    exact = np.mean(
        [
            average_precision_score(database[1] == label, -row)
            for row, label in zip(cdist(*means), queries[1], strict=True)
        ]
    )
    assert compute_map(hasher, queries, database) > 0.9 * exact


VALID_SET = np.ones((3, DIMENSION))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.empty((0, DIMENSION)), "set 1 is empty"),
        ([], "set 1 is empty"),
        (VALID_SET * np.nan, "set 1 holds NaN or infinity"),
        (VALID_SET[:, :5], "set 1 has 5 dimensions where 12"),
        (VALID_SET[0], r"still images as points\[:, None\]"),
        ([[1, 2], [3]], "set 1 is not an .* array of numbers"),
        ([["a", "b"]], "set 1 is not an .* array of numbers"),
    ],
)
def test_invalid_set_is_named_in_error(bad, message):
    with pytest.raises(ValueError, match=message):
        SetHasher().fit([VALID_SET, bad], [0, 1])
    with pytest.raises(ValueError, match=message):
        get_fitted_hasher("auto").encode([VALID_SET, bad], "query")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SetHasher().fit([], []), "no training sets"),
        (lambda: SetHasher().fit(TRAIN[0], 32 * ["cat"]), "two classes, but every label is 'cat'"),
        (lambda: SetHasher().fit(TRAIN[0], [0, 1]), r"labels must have shape \(32,\)"),
        (lambda: SetHasher().fit(TRAIN[0][:2], ["a", float("nan")]), r"labels\[1\] is nan"),
        (lambda: SetHasher().fit([VALID_SET, VALID_SET], [0, 1]), "Every training point is the same"),
        (lambda: create_hasher("paper").fit(*TRAIN, *create_blobs(3, 0)), "Class 3 must occur in both"),
        (lambda: SetHasher().fit([1e200 * VALID_SET, -1e200 * VALID_SET], [0, 1]), "too large or too small"),
        (lambda: SetHasher().fit([VALID_SET]), "at least two sets"),
        (lambda: create_hasher("paper").fit(TRAIN[0]), "require labels"),
        (lambda: SetHasher(0), "bits must be"),
        (lambda: SetHasher(learner="best"), "learner must be"),
        (lambda: SetHasher(kernels="structural"), "settings of learner='paper'"),
        (lambda: SetHasher(learner="paper", unseen_classes=True), "unseen_classes requires"),
        (lambda: SetHasher(store_points=False), "requires unseen_classes=True"),
        (lambda: SetHasher().encode([VALID_SET], "query"), "call fit"),
        (lambda: get_fitted_hasher("auto").encode([VALID_SET], "gallery"), "side must be"),
    ],
)
def test_invalid_call_names_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@each_learner
def test_a_saved_model_gives_the_same_codes(learner, tmp_path):
    get_fitted_hasher(learner).save(tmp_path / "model")
    loaded = SetHasher.load(tmp_path / "model")
    assert (
        loaded.fingerprint == get_fitted_hasher(learner).fingerprint != create_hasher(learner).fit(*QUERIES).fingerprint
    )
    for side in "query", "database":
        np.testing.assert_array_equal(
            loaded.encode(QUERIES[0], side), get_fitted_hasher(learner).encode(QUERIES[0], side)
        )


@each_learner
def test_version_1_files_still_open_and_agree(learner):
    """Never regenerate these files: they stand for the ones that users have."""
    hasher, index = SetHasher.load(STORED / f"v1-{learner}.npz"), CodeIndex.load(STORED / f"v1-{learner}-index.npz")
    expected = np.load(STORED / "v1-codes.npz")
    assert index.model == hasher.fingerprint
    assert index.ids == ["007", 7, "é", "last"]
    for side in "query", "database":
        np.testing.assert_array_equal(hasher.encode(expected["sets"], side), expected[f"{learner}-{side}"])
    assert [actual.ids for actual in index.within(expected[f"{learner}-database"], 0)] == [[item] for item in index.ids]


@pytest.mark.parametrize("name", ["v2-auto", "v2-unseen", "v3-auto"])
def test_later_versions_still_open_and_agree(name):
    version, learner = name.split("-")
    hasher, expected = SetHasher.load(STORED / f"{name}.npz"), np.load(STORED / f"{version}-codes.npz")
    np.testing.assert_array_equal(hasher.encode(expected["sets"], "query"), expected[learner])
    for position, matches in enumerate(SetIndex.load(STORED / f"{name}-index.npz", hasher).search(expected["sets"], 1)):
        assert (matches.ids, matches.similarities is None) == ([position], version == "v2")


def test_damaged_and_foreign_files_are_refused(tmp_path):
    path = tmp_path / "model.npz"
    get_fitted_hasher("auto").save(path)
    content, arrays = path.read_bytes(), dict(np.load(path))
    middle = len(content) // 2
    for damaged in b"", content[:middle], content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"model\.npz is damaged"):
            SetHasher.load(path)
    for write, message in (
        (
            lambda: np.savez(path, **{name: arrays[name] for name in arrays.keys() - {"input_scale"}}),
            r"damaged model.*input_scale",
        ),
        (lambda: np.savez(path, header=np.array([{}])), "allow_pickle=False"),
        (lambda: np.savez(path, points=VALID_SET), "not an ish_jax model"),
        (lambda: np.savez(path, header=np.frombuffer(b"[" * 1_000_000, np.uint8)), "not an ish_jax model"),
        (lambda: CodeIndex(8).save(path), "is an ish_jax index"),
        (lambda: path.write_bytes(serialize_archive("model", 99, {}, {})), "format version 99"),
    ):
        write()
        with pytest.raises(ValueError, match=message):
            SetHasher.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    get_fitted_hasher("auto").save(tmp_path / "model.npz")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        get_fitted_hasher("paper").save(tmp_path / "model.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["model.npz"]
    assert SetHasher.load(tmp_path / "model.npz").fingerprint == get_fitted_hasher("auto").fingerprint


@each_learner
def test_used_hasher_can_be_pickled_and_cloned(learner):
    hasher = get_fitted_hasher(learner)
    expected = hasher.encode(QUERIES[0], "query")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(hasher)).encode(QUERIES[0], "query"), expected)
    copy = clone(hasher)
    assert copy.get_params() == hasher.get_params()
    assert copy.set_params(bits=8).fit(*TRAIN).encode(QUERIES[0], "query").shape == (20, 8)


@each_learner
def test_x64_mode_gives_the_same_codes(learner):
    expected = get_fitted_hasher(learner).encode(QUERIES[0], "query")
    jax.config.update("jax_enable_x64", True)
    try:
        actual = create_hasher(learner).fit(*TRAIN).encode(QUERIES[0], "query")
    finally:
        jax.config.update("jax_enable_x64", False)
    np.testing.assert_array_equal(actual, expected)


def test_dataframe_columns_are_matched_by_name():
    frames = [pd.DataFrame(points, columns=list("abcdefghijkl")) for points in TRAIN[0]]
    hasher = SetHasher.from_bytes(create_hasher("auto").fit(frames, TRAIN[1]).to_bytes())
    reordered = [frame.iloc[:, ::-1] for frame in frames]
    np.testing.assert_array_equal(hasher.encode(reordered, "query"), hasher.encode(TRAIN[0], "query"))
    with pytest.raises(ValueError, match="set 0: the column 'a' is missing"):
        hasher.encode([frames[0].rename(columns={"a": "z"})], "query")


def test_overlapping_fits_restore_blas_threads(monkeypatch):
    first_started, second_started, first_finished = (threading.Event() for _ in range(3))

    def wait_in_fit(hasher, *arguments):
        started, proceed = (second_started, first_finished) if hasher.seed else (first_started, second_started)
        started.set()
        assert proceed.wait(30)

    monkeypatch.setattr(SetHasher, "_fit_encoder", wait_in_fit)
    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(2) as executor:
        expected = threadpool_info()
        first = executor.submit(SetHasher(seed=0).fit, *TRAIN)
        assert first_started.wait(30)
        second = executor.submit(SetHasher(seed=1).fit, *TRAIN)
        first.result()
        first_finished.set()
        second.result()
        assert threadpool_info() == expected


@pytest.mark.parametrize("kind", ["model", "index"])
def test_random_damage_gives_original_content_or_input_error(kind, tmp_path):
    path, rng = tmp_path / "file.npz", np.random.default_rng(0)
    cls, original = (
        (SetHasher, get_fitted_hasher("auto"))
        if kind == "model"
        else (CodeIndex, CodeIndex.load(STORED / "v1-auto-index.npz"))
    )

    def get_content(loaded):
        if kind == "model":
            return loaded.fingerprint, loaded.get_params()
        return loaded.model, [(ids, distances.tolist()) for ids, distances in loaded.search(np.eye(loaded.bits))]

    original.save(path)
    content, expected, error_count = path.read_bytes(), get_content(original), 0
    for trial in range(600):
        damaged, length = bytearray(content), rng.choice([1, 1, 64, 512])
        # Every other trial hits the zip directory at the end, which has no checksum.
        start = rng.integers(max(len(content) - 1500, 0) if trial % 2 else 0, len(content))
        damaged[start : start + length] = rng.bytes(len(damaged[start : start + length]))
        path.write_bytes(damaged)
        try:
            assert get_content(cls.load(path)) == expected
        except InputError as error:
            assert "file.npz" in str(error)
            error_count += 1
    assert error_count > 300
