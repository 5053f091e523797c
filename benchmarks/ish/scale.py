"""The recall and the time of approximate search among millions of codes."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.ish.measurements import time_call
from ish_jax import CodeIndex
from ish_jax.learners.codes import create_random_rotation

SETS_PER_IDENTITY = 10
QUERY_COUNT = 200
# The cosine between two sets of one identity is about 0.55, and the identities form no clusters.
_DIMENSION, _SPECTRUM_EXPONENT, _NOISE = 256, 0.75, 0.9
_NOISE_BANK_SIZE = _CHUNK_SIZE = 50_000


def create_codes(count: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `count` packed codes of Gaussian identities with a power-law spectrum, and (queries, bits) new ones."""
    rng = np.random.default_rng(0)
    scales = np.arange(1, _DIMENSION + 1)[:, None] ** (-_SPECTRUM_EXPONENT / 2)
    projection = (scales * create_random_rotation(_DIMENSION, bits, rng)).astype(np.float32)

    def sample_values(row_count: int) -> np.ndarray:
        return rng.standard_normal((row_count, _DIMENSION), np.float32) @ projection

    noise_bank, chunks = _NOISE * sample_values(_NOISE_BANK_SIZE), []
    for _ in range(-(-count // _CHUNK_SIZE)):
        centers = sample_values(_CHUNK_SIZE // SETS_PER_IDENTITY)
        values = noise_bank[rng.permutation(_NOISE_BANK_SIZE)].reshape(len(centers), SETS_PER_IDENTITY, bits)
        chunks.append(np.packbits(values > -centers[:, None], axis=2).reshape(_CHUNK_SIZE, -1))
    return np.concatenate(chunks)[:count], centers[:QUERY_COUNT] + _NOISE * sample_values(QUERY_COUNT) > 0


def measure_scale(count: int, bits: int) -> dict[str, Any]:
    """Returns the recall of the top 10 for new queries, and the median milliseconds of one query."""
    packed, queries = create_codes(count, bits)
    index = CodeIndex.from_packed(bits, packed, list(range(count)))
    build_seconds, probed_fraction = time_call(index.build_clusters)
    exact_matches = index.search(queries, exact=True)
    runs = [time_call(partial(index.search, query[None])) for query in queries]
    # A result at the same distance as the exact tenth is as good as it.
    is_recalled = [
        matches.distances <= exact.distances[-1] for (_, (matches,)), exact in zip(runs, exact_matches, strict=True)
    ]

    def measure_milliseconds(k: int, exact: bool) -> float:
        return 1000 * np.median([time_call(partial(index.search, query[None], k, exact))[0] for query in queries[:20]])

    figures = {
        "recall": np.mean(is_recalled),
        "probed_fraction": probed_fraction,
        "top_10_ms": 1000 * np.median([seconds for seconds, _ in runs]),
        "top_200_ms": measure_milliseconds(200, exact=False),
        "exact_ms": measure_milliseconds(10, exact=True),
        "build_s": build_seconds,
    }
    return {f"{count:,} codes of {bits} bits": figures}
