"""Tracklet search on a model's test identities: accuracy, the thresholds' error rates, and the cost of a large index.

The test split needs one track for each identity and camera, as WARD has. Give one --model for each trial.
"""

import argparse
import collections
import functools
import itertools
import statistics
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np

import hos_jax
from hos_jax.data.dataset import open_evaluation_dataset
from hos_jax.search.calibration import fit_calibration
from hos_jax.search.items import compute_mean_embedding
from hos_jax.search.labelled import LabelledSets, embed_groups, embed_training_sets, group_images
from hos_jax.search.store import Entry, IndexStore
from hos_jax.search.thresholds import Pairing
from hos_jax.search.tracklets import DEFAULT_BITS, RandomHyperplaneHasher
from ish_jax import SetHasher
from ish_jax.io.text import format_table
from ish_jax.retrieval.metrics import compute_hamming_distances

SEED_COUNT, SPLIT_COUNT, MAX_FRAMES = 3, 50, 100
FALSE_ACCEPT_RATES = (0.01, None, 0.1)  # None is the default, which depends on the number of identities

type Measurements = dict[tuple[str, str], list[float]]  # by table row and column


def select_sets(sets: LabelledSets, mask: np.ndarray) -> LabelledSets:
    """Returns the sets at which the boolean `mask` is true."""
    columns: Any = sets
    return LabelledSets._make(list(itertools.compress(column, mask)) for column in columns)


def compute_means(embeddings: list[np.ndarray]) -> np.ndarray:
    """Returns the mean embeddings (sets, dimension)."""
    return np.stack([compute_mean_embedding(frames) for frames in embeddings])


def measure_accuracy(training: LabelledSets, test: LabelledSets, measurements: Measurements) -> None:
    """Adds the mAP of each ranking method, for tracklets and single frames that query the other modality."""
    infrared = np.array(test.infrared)
    hashers: list[SetHasher | RandomHyperplaneHasher] = [
        SetHasher(DEFAULT_BITS, unseen_classes=True, store_points=False, seed=seed).fit(*training[:2])
        for seed in range(SEED_COUNT)
    ]
    hashers.append(RandomHyperplaneHasher(DEFAULT_BITS, test.embeddings[0].shape[1]))
    for direction, is_query in ("visible to infrared", ~infrared), ("infrared to visible", infrared):
        queries, gallery = select_sets(test, is_query), select_sets(test, ~is_query)
        single_frames = [frame[None] for frames in queries.embeddings for frame in frames]
        frame_identities = np.repeat(queries.identities, list(map(len, queries.embeddings)))
        for column, embeddings, identities in (
            (f"Tracklet, {direction}", queries.embeddings, queries.identities),
            (f"Image, {direction}", single_frames, frame_identities),
        ):
            methods = [("Mean embeddings", -compute_means(embeddings) @ compute_means(gallery.embeddings).T)]
            for hasher in hashers:
                if isinstance(hasher, SetHasher):
                    whitened = [hasher.embed(compute_means(sets)[:, None]) for sets in (embeddings, gallery.embeddings)]
                    methods.append(("Whitened mean embeddings", -whitened[0] @ whitened[1].T))
                codes = hasher.encode(embeddings, "query"), hasher.encode(gallery.embeddings, "database")
                name = "Learned codes" if isinstance(hasher, SetHasher) else "Random codes"
                methods.append((name, compute_hamming_distances(*codes)))
            for name, distances in methods:
                measurements[name, column].append(100 * hos_jax.score(distances, identities, gallery.identities).mAP)


def measure_error_rates(test: LabelledSets, measurements: Measurements) -> None:
    """Adds the error rates of visible queries, for random splits into calibration, present and absent identities."""
    rng, infrared = np.random.default_rng(0), np.array(test.infrared)
    for _ in range(SPLIT_COUNT):
        thirds = np.array_split(rng.permutation(np.unique(test.identities)), 3)
        is_calibration, is_present, is_absent = (np.isin(test.identities, third) for third in thirds)
        gallery = select_sets(test, is_present & infrared)
        max_frame_count = max(map(len, gallery.embeddings))
        for rate in FALSE_ACCEPT_RATES:
            calibration = fit_calibration(select_sets(test, is_calibration), rate, "", True)
            for name, tracklets in ("Images", False), ("Tracklets", True):
                row = f"{name}, rate {calibration['false_accept_rate']:g}"
                vectorize: Any = compute_means if tracklets else np.concatenate
                vectors, pairing = vectorize(gallery.embeddings), Pairing(False, True, tracklets, tracklets)
                owners = np.repeat(gallery.identities, 1 if tracklets else list(map(len, gallery.embeddings)))
                for index in np.flatnonzero(~is_calibration & ~infrared):
                    frames = test.embeddings[index]
                    frame_counts = (len(frames), max_frame_count) if tracklets else ()
                    threshold = calibration.compute_threshold(pairing, len(vectors), frame_counts)
                    assert threshold is not None and threshold.miss_rate is not None
                    accepted = vectorize([frames]) @ vectors.T >= threshold.similarity
                    if is_absent[index]:
                        measurements[row, "False accepts"] += (100.0 * accepted.any(1)).tolist()
                    else:
                        is_found = accepted[:, owners == test.identities[index]].any(1)
                        measurements[row, "Misses"] += (100.0 * ~is_found).tolist()
                        measurements[row, "Predicted misses"] += [100 * threshold.miss_rate] * len(is_found)


def print_means(title: str, measurements: Measurements) -> None:
    """Prints the mean of each cell as a Markdown table."""
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*measurements, strict=True))
    cells = [[row, *(statistics.fmean(measurements[row, column]) for column in columns)] for row in rows]
    print(format_table(cells, [title, *columns], "markdown", ".1f"), end="\n\n")


def measure_cost(model: hos_jax.Model, directory: Path, count: int) -> None:
    """Prints the size and query time of an index of `count` random codes; an exhaustive search ignores their values."""
    rng = np.random.default_rng(0)
    query = {"query": list(rng.integers(0, 256, (4, model.height, model.width, 3), np.uint8))}
    for codes_only in (False, True):
        file = directory / f"{codes_only}.index"
        gallery = hos_jax.TrackletGallery(model, file, codes_only=codes_only)
        empty_size = file.stat().st_size
        vector = None if codes_only else compute_mean_embedding(rng.normal(size=(1, model.dimension)))
        names = (f"/data/yard/{number:07d}" for number in range(count))
        entries = (
            Entry(name, True, bytes(8), f"{name}/2.jpg", rng.bytes(DEFAULT_BITS // 8), "", "", (), bytes(8), 4)
            for name in names
        )
        IndexStore(file).put_entries((entry, vector) for entry in entries)
        gallery.hasher.encode([model.embed(query["query"], "visible")], "query")  # compiles
        durations = timeit.repeat(
            functools.partial(gallery.search, query, "visible", threshold=None), number=1, repeat=21
        )
        print(
            f"{count:,} tracklets, {codes_only=}: {(file.stat().st_size - empty_size) / count:.0f} bytes each on disk, "
            f"first query {durations[0]:.2f} s, later ones {1000 * statistics.median(durations[1:]):.1f} ms"
        )


def main() -> None:
    """Runs the benchmark."""
    parser = argparse.ArgumentParser("python -m benchmarks.tracklets", description=__doc__)
    parser.add_argument("--model", action="append", metavar="RUN", help="default: runs/demo")
    parser.add_argument("--tracklets", type=int, default=1_000_000, help="the size of the timed index, or 0")
    options = parser.parse_args()
    accuracy: Measurements = collections.defaultdict(list)
    error_rates: Measurements = collections.defaultdict(list)
    for model in map(hos_jax.load, options.model or ["runs/demo"]):
        dataset = open_evaluation_dataset(model.stored.config.data, model.stored.trained_on)
        test = embed_groups(model, group_images(dataset, "test", max_identities=500, by_camera=True), MAX_FRAMES, True)
        measure_accuracy(embed_training_sets(model, None, True), test, accuracy)
        measure_error_rates(test, error_rates)
    print_means("mAP", accuracy)
    print_means("% of queries", error_rates)
    if options.tracklets:
        with tempfile.TemporaryDirectory() as directory:
            measure_cost(model, Path(directory), options.tracklets)


if __name__ == "__main__":
    main()
