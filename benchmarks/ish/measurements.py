"""Each function returns rows of named figures."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from benchmarks.ish import numpy_ish
from ish_jax import CodeIndex, SetHasher, score
from ish_jax.config import DataConfig
from ish_jax.evaluation.protocols import LabelledSets, Split, load_protocol

LEARNERS: dict[str, dict[str, Any]] = {
    "paper": {"learner": "paper"},
    "auto": {},
    "auto, unseen classes": {"unseen_classes": True},
}


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def create_synthetic_sets(count: int, dimension: int = 512, seed: int = 0, classes: int = 10) -> LabelledSets:
    """Overlapping Gaussian classes, in sets of the paper's 25 to 50 points."""
    centers = np.random.default_rng(0).standard_normal((classes, dimension), np.float32) / np.float32(dimension**0.5)
    rng, labels = np.random.default_rng(seed + 1), np.arange(count) % classes
    return LabelledSets(
        [centers[c] + rng.standard_normal((rng.integers(25, 51), dimension), np.float32) for c in labels], labels
    )


def measure_speed(source: str | None) -> dict[str, Any]:
    """Fit 48 bits on 195 sets and encode 1,677. Medians of three alternating runs; the d x d form runs once."""
    if source:
        split = load_protocol(DataConfig(source=source))[0](0)
    else:
        split = Split(
            create_synthetic_sets(195), create_synthetic_sets(100, seed=1), create_synthetic_sets(1577, seed=2)
        )

    def run(fit: Callable[[], Callable[..., np.ndarray]]) -> dict[str, float]:
        fit_s, encode = time_call(fit)
        encode_s, codes = time_call(
            lambda: (encode(split.query.sets, "query"), encode(split.database.sets, "database"))
        )
        mean_map = score(codes[0], codes[1], split.query.labels, split.database.labels).mAP
        return {"fit_s": fit_s, "encode_s": encode_s, "total_s": fit_s + encode_s, "mAP": mean_map}

    def fit_hasher(learner: str) -> Callable[..., np.ndarray]:
        return SetHasher(48, learner=learner).fit(*split.train).encode

    fits = {learner: partial(fit_hasher, learner) for learner in ("paper", "auto")}
    cold = {learner: run(fit) for learner, fit in fits.items()}
    fits["numpy_low_rank"] = partial(numpy_ish.fit_encoder, *split.train, 48, low_rank=True)
    rounds = [{name: run(fit) for name, fit in fits.items()} for _ in range(3)]
    results = {name: sorted((runs[name] for runs in rounds), key=itemgetter("total_s"))[1] for name in fits}
    results["numpy_direct"] = run(partial(numpy_ish.fit_encoder, *split.train, 48, low_rank=False))
    for learner, first in cold.items():
        warm = results[learner]
        warm["compile_s"] = first["total_s"] - warm["total_s"]
        warm |= {f"vs_{name}": results[name]["total_s"] / warm["total_s"] for name in results if name not in cold}
    return results


def measure_scaling() -> dict[str, Any]:
    """Milliseconds per encoded set, by the number of sets in the call."""
    sets, results = create_synthetic_sets(4000, seed=1).sets, {}
    for name, settings in LEARNERS.items():
        encode = partial(SetHasher(48, **settings).fit(*create_synthetic_sets(195)).encode, side="database")
        encode(sets[:1]), encode(sets[:100])
        results[name] = {n: 1000 * time_call(partial(encode, sets[:n]))[0] / n for n in (1, 250, 1000, 4000)}
    return results


def _measure_fit(count: int, dimension: int, classes: int, settings: dict[str, Any]) -> dict[str, float]:
    seconds, _ = time_call(
        partial(SetHasher(48, **settings).fit, *create_synthetic_sets(count, dimension, classes=classes))
    )
    return {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, "fit_s": seconds}


def measure_memory() -> dict[str, Any]:
    """Peak resident memory (as Linux counts it) of a fresh process that makes the data and fits."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        return {
            f"{name}, {count} sets, {classes} classes, {dimension}-d": executor.submit(
                _measure_fit, count, dimension, classes, settings
            ).result()
            for count, dimension, classes in ((5000, 512, 500), (195, 3584, 10))
            for name, settings in LEARNERS.items()
        }


def measure_search(count: int = 10_000_000) -> dict[str, Any]:
    """The top 10 of 10 million codes, beside a plain faiss index; medians of five alternating runs."""
    import faiss

    rng, results = np.random.default_rng(0), {}
    for bits in 48, 64, 256:
        index, faiss_index = CodeIndex(bits), faiss.IndexBinaryFlat(bits)
        for start in range(0, count, count // 10):
            packed = rng.integers(256, size=(count // 10, bits // 8), dtype=np.uint8)
            index.add(np.unpackbits(packed, axis=1).view(bool), range(start, start + len(packed)))
            faiss_index.add(packed)
        for queries in rng.random((1, bits)) < 0.5, rng.random((32, bits)) < 0.5:
            calls = partial(index.search, queries, 10), partial(faiss_index.search, np.packbits(queries, axis=1), 10)
            index_s, faiss_s = np.median([[time_call(call)[0] for call in calls] for _ in range(5)], axis=0)
            results[f"{bits} bits, {len(queries)} queries"] = {
                "index_s": index_s,
                "faiss_s": faiss_s,
                "ratio": index_s / faiss_s,
            }
    return results
