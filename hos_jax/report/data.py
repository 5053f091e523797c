"""Computes what the report shows about one model on one dataset."""

import os
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from hos_jax.config import DataConfig
from hos_jax.data.cache import ImageCache
from hos_jax.data.table import Dataset, EvaluationProtocol, ImageTable
from hos_jax.inference.model import Model
from hos_jax.report.attribution import Explanation, explain_similarity
from hos_jax.scoring.breakdown import CameraScores, PairHistogram, classify_pairs, score_cameras
from hos_jax.scoring.evaluation import (
    EmbeddingTable,
    embed_protocol_images,
    get_protocol_indices,
    open_test_dataset,
    rank_galleries,
    score_protocol,
)
from hos_jax.scoring.results import ProtocolScores
from hos_jax.training.logs import read_metrics

WORST_EXAMPLE_COUNT, OTHER_EXAMPLE_COUNT = 6, 6
RANKED_LIST_LENGTH = 8
_WORST_GRAD_CAM_COUNT = 2
_MAX_PATH_COMPONENTS = 3


class RankedImage(NamedTuple):
    """A gallery image in a query's ranked list. `rank` counts images from 1."""

    table_index: int
    rank: int
    similarity: float
    is_match: bool


class Example(NamedTuple):
    """A query, the top of its ranked list, and its nearest true match, wherever that ranks."""

    query_index: int
    average_precision: float
    ranked_images: list[RankedImage]
    nearest_match: RankedImage


class Direction(NamedTuple):
    """The results of one set of queries, such as the visible images of one dataset.

    Attributes:
        protocol: The first protocol that has these queries.
        file_names: The relative path of each of its images, by table index.
        sorted_queries: The table indices of the queries that have a match, by ascending AP in the first gallery.
        average_precisions: Their AP.
        examples: The worst query of each of the worst identities, then queries at even steps up to the best.
        cameras: The scores by camera.
        explained_examples: The examples that Grad-CAM is computed for.
        query_explanation: The maps on each of their queries, of its similarity to its nearest match.
        match_explanation: The maps of the same similarity on the match.
    """

    protocol: EvaluationProtocol
    file_names: dict[int, str]
    sorted_queries: np.ndarray
    average_precisions: np.ndarray
    examples: list[Example]
    cameras: list[CameraScores]
    explained_examples: list[Example]
    query_explanation: Explanation
    match_explanation: Explanation


class ReportData(NamedTuple):
    """The inputs of the figures.

    Attributes:
        model: The model.
        dataset: The dataset that it was scored on.
        image_cache: The pixels of the dataset's images.
        embeddings: The embeddings of its test images.
        scores: The scores of each protocol.
        metrics: The lines of the run's metrics.jsonl. An export has none.
        directions: The results of each set of queries.
        pairs: The similarities of each direction's pairs, by protocol name. A direction with the same pairs as an
            earlier one is omitted.
    """

    model: Model
    dataset: Dataset
    image_cache: ImageCache
    embeddings: EmbeddingTable
    scores: list[ProtocolScores]
    metrics: list[dict[str, Any]]
    directions: list[Direction]
    pairs: dict[str, PairHistogram]


def compute_report_data(model: Model, data: DataConfig, flip: bool, reference: ReportData | None = None) -> ReportData:
    """Evaluates a model and explains its example queries.

    Args:
        model: The model.
        data: The dataset.
        flip: As in `Model.embed`.
        reference: Another model's results, whose example queries are used if it has the same test images.

    Returns:
        The inputs of the figures.
    """
    dataset = open_test_dataset(model, data)
    table = dataset.table
    image_cache = ImageCache(table.path, model.height, model.width)
    embeddings = embed_protocol_images(model, table, image_cache, dataset.protocols, flip)
    scores = [score_protocol(protocol, table, embeddings) for protocol in dataset.protocols]
    metrics = read_metrics(model.directory) if model.directory else []
    run = ReportData(model, dataset, image_cache, embeddings, scores, metrics, directions=[], pairs={})

    example_queries = {}
    if reference and has_same_test_images(reference, run):
        for direction in reference.directions:
            example_queries[direction.protocol.name] = [example.query_index for example in direction.examples]
    query_sets, pair_sets = set(), set()
    for protocol in dataset.protocols:
        queries, gallery = frozenset(protocol.queries.tolist()), frozenset(np.concatenate(protocol.galleries).tolist())
        if queries in query_sets:
            continue
        run.directions.append(_compute_direction(run, protocol, example_queries.get(protocol.name)))
        if (gallery, queries) not in pair_sets:
            run.pairs[protocol.name] = PairHistogram.from_protocol(protocol, table, embeddings)
        query_sets.add(queries)
        pair_sets.add((queries, gallery))
    return run


def has_same_test_images(first: ReportData, second: ReportData) -> bool:
    """Returns whether two models were scored on the same images. Data without splits omits each one's seen people."""
    return first.dataset.table.path.tolist() == second.dataset.table.path.tolist()


def _compute_direction(run: ReportData, protocol: EvaluationProtocol, example_queries: list[int] | None) -> Direction:
    table = run.dataset.table
    (accumulator,) = rank_galleries(protocol._replace(galleries=protocol.galleries[:1]), table, run.embeddings)
    precisions = accumulator.query_average_precision
    order = np.argsort(precisions, kind="stable")[: np.count_nonzero(~np.isnan(precisions))]  # NaN sorts last.
    sorted_queries, precisions = protocol.queries[order], precisions[order]
    example_queries = example_queries or _select_example_queries(table, sorted_queries)
    precision_by_query = dict(zip(sorted_queries.tolist(), precisions.tolist(), strict=True))
    examples = [_rank_example(run, protocol, query, precision_by_query[query]) for query in example_queries]

    explained = examples[:_WORST_GRAD_CAM_COUNT] + examples[_WORST_GRAD_CAM_COUNT:][-OTHER_EXAMPLE_COUNT:]
    queries = np.array([example.query_index for example in explained])
    matches = np.array([example.nearest_match.table_index for example in explained])
    query_explanation, match_explanation = (
        explain_similarity(
            run.model, run.image_cache[images], bool(table.infrared[images[0]]), run.embeddings.get_embeddings(targets)
        )
        for images, targets in ((queries, matches), (matches, queries))
    )
    return Direction(
        protocol=protocol,
        file_names=_get_file_names(table, get_protocol_indices([protocol])),
        sorted_queries=sorted_queries,
        average_precisions=precisions,
        examples=examples,
        cameras=score_cameras(protocol, table, run.embeddings),
        explained_examples=explained,
        query_explanation=query_explanation,
        match_explanation=match_explanation,
    )


def _select_example_queries(table: ImageTable, sorted_queries: np.ndarray) -> list[int]:
    """Selects from queries in order of AP. The worst have distinct identities, as one person's frames fail alike."""
    _, first_positions = np.unique(table.identity[sorted_queries], return_index=True)
    worst = np.sort(first_positions)[:WORST_EXAMPLE_COUNT].tolist()
    others = np.linspace(worst[-1], len(sorted_queries) - 1, 1 + OTHER_EXAMPLE_COUNT).round().astype(int)
    return sorted_queries[np.union1d(worst, others)].tolist()


def _rank_example(run: ReportData, protocol: EvaluationProtocol, query: int, average_precision: float) -> Example:
    """Ranks the first gallery for the query at the table index `query`, under the protocol's camera rule."""
    gallery, queries = protocol.galleries[0], np.array([query])
    (is_match,), (is_valid,) = classify_pairs(run.dataset.table, queries, gallery, protocol.protocol)
    similarities = run.embeddings.get_embeddings(gallery) @ run.embeddings.get_embeddings(queries)[0]
    order = np.argsort(-similarities, kind="stable")
    order = order[is_valid[order]]

    def describe_rank(position: int) -> RankedImage:
        column = order[position]
        return RankedImage(int(gallery[column]), position + 1, float(similarities[column]), bool(is_match[column]))

    ranked_images = [describe_rank(position) for position in range(min(RANKED_LIST_LENGTH, len(order)))]
    return Example(query, average_precision, ranked_images, describe_rank(int(is_match[order].argmax())))


def _get_file_names(table: ImageTable, indices: np.ndarray) -> dict[int, str]:
    """Returns the last components of each path below the images' common directory, which is not disclosed."""
    paths = {index: str(table.path[index]) for index in indices.tolist()}
    common_depth = len(PurePath(os.path.commonpath([os.path.dirname(path) for path in paths.values()])).parts)
    return {
        index: "/".join(PurePath(path).parts[common_depth:][-_MAX_PATH_COMPONENTS:]) for index, path in paths.items()
    }
