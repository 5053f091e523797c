"""Measures the similarities of impostors and of true matches on identities that the model was not trained on."""

import itertools
import logging
import math
from typing import Any, NamedTuple

import numpy as np

from hos_jax.inference.model import Model
from hos_jax.inference.storage import CALIBRATION_FILE
from hos_jax.search.items import compute_mean_embedding
from hos_jax.search.labelled import LabelledSets, embed_calibration_sets
from hos_jax.search.thresholds import FORMAT_VERSION, Calibration, Pairing, count_required_identities, fit_score_model
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike, write_json

_log = logging.getLogger(__name__)
DEFAULT_FALSE_ACCEPT_RATE = 0.01
MIN_IDENTITIES = 10
_SAMPLED_IDENTITIES = 500  # of a larger dataset, unless the rate needs more
_MODALITY_PAIRS = ((False, True), (True, False), (False, False), (True, True))  # whether query and gallery are infrared


class _Samples(NamedTuple):
    """The images, or the tracklets, of one modality."""

    vectors: np.ndarray  # (samples, dimension)
    identities: np.ndarray  # (samples,)
    set_indices: np.ndarray  # (samples,): the tracklet that each belongs to


def calibrate_threshold(
    model: Model,
    data: PathLike | None = None,
    false_accept_rate: float | None = None,
    flip: bool = True,
    save: bool = True,
) -> Calibration:
    """Calibrates the thresholds below which a search answers "no match".

    Args:
        model: The model to calibrate.
        data: A labelled dataset: its validation split, or all of it if it has no splits. The default is the model's
            own validation split.
        false_accept_rate: The maximum fraction of queries of absent people that get a match, in a gallery of any size.
            Confirming it takes 1 / rate - 1 identities. The default is 0.01, or the lowest rate that fewer support.
        flip: Whether each embedding is averaged with that of the mirror image, as in the searches.
        save: Whether to store the result beside the model, where searches find it.

    Returns:
        The stored record, a dictionary that a search also accepts as its `threshold`.

    Raises:
        InputError: If the data holds training identities, unreadable images, or too few pairs for the rate.
    """
    if false_accept_rate is not None and not 0 < false_accept_rate < 1:
        raise InputError(f"false_accept_rate must lie between 0 and 1, as 0.01 does; got {false_accept_rate}.")
    min_identities = count_required_identities(false_accept_rate or DEFAULT_FALSE_ACCEPT_RATE)
    labelled = embed_calibration_sets(model, data, flip, max(_SAMPLED_IDENTITIES, min_identities))
    calibration = fit_calibration(labelled, false_accept_rate, model.fingerprint, flip)
    if save and model.directory is not None:
        write_json(model.directory / CALIBRATION_FILE, calibration, private=False)
    return calibration


def fit_calibration(
    labelled: LabelledSets, false_accept_rate: float | None, fingerprint: str, flip: bool
) -> Calibration:
    """Fits a `ScoreModel` to each pairing of images and tracklets in `labelled`. See `calibrate_threshold`."""
    names, identities = np.unique(labelled.identities, return_inverse=True)
    infrared, sets = np.array(labelled.infrared), labelled.embeddings
    identity_count = min(len(np.unique(identities[infrared == value])) for value in (False, True))
    if identity_count < MIN_IDENTITIES:
        raise InputError(
            f"Calibration needs at least {MIN_IDENTITIES} identities in each modality; got {identity_count}. "
            "Name more labelled people with --data=PATH."
        )
    false_accept_rate = _resolve_rate(false_accept_rate, identity_count)
    sizes = np.array([len(frames) for frames in sets])
    samples = {}
    for is_infrared in (False, True):
        indices = np.flatnonzero(infrared == is_infrared)
        frame_owners = np.repeat(indices, sizes[indices])
        frames = np.concatenate([sets[index] for index in indices])
        means = np.stack([compute_mean_embedding(sets[index]) for index in indices])
        samples[is_infrared, False] = _Samples(frames, identities[frame_owners], frame_owners)
        samples[is_infrared, True] = _Samples(means, identities[indices], indices)

    # Whether the query, and the gallery, are tracklets.
    item_types = [(False, False), (False, True), (True, True)] if np.median(sizes) > 1 else [(False, False)]
    has_camera, score_models = np.array(labelled.cameras) != "", {}
    operating_points: dict[str, dict[str, Any]] = {}
    for item_type, modalities in itertools.product(item_types, _MODALITY_PAIRS):
        pairing = Pairing(*modalities, *item_type)
        queries = samples[pairing.query_infrared, pairing.query_is_tracklet]
        gallery = samples[pairing.gallery_infrared, pairing.gallery_is_tracklet]
        excluded_mask = queries.set_indices[:, None] == gallery.set_indices
        similarities = queries.vectors @ gallery.vectors.T
        if not pairing.gallery_is_tracklet and pairing.modality_key not in operating_points:
            genuine_mask = queries.identities[:, None] == gallery.identities
            pair_mask = np.ones_like(genuine_mask)
            if queries is gallery:
                pair_mask = np.triu(pair_mask, 1)
                # Without cameras, each image counts as a sighting of its own.
                excluded_mask &= has_camera[gallery.set_indices] | np.eye(len(excluded_mask), dtype=bool)
            scores = similarities[pair_mask & ~genuine_mask], similarities[pair_mask & genuine_mask]
            operating_points[pairing.modality_key] = _measure_operating_point(*scores, false_accept_rate)
        score_model = fit_score_model(similarities, queries.identities, gallery.identities, excluded_mask)
        score_models[str(pairing)] = score_model._asdict()

    # The squared norm of the sum of n unit vectors is n + n (n - 1) times their mean similarity.
    pair_sum = sum(np.square(frames.sum(0, dtype=np.float64)).sum() - len(frames) for frames in sets)
    frame_similarity = float(np.clip(pair_sum / max(int(sizes @ (sizes - 1)), 1), 1e-3, 1))
    calibration = Calibration(
        format=FORMAT_VERSION,
        model=fingerprint,
        flip=bool(flip),
        people=len(names),
        false_accept_rate=float(false_accept_rate),
        pairings=operating_points,
        score_models=score_models,
        frame_count=float(np.median(sizes)),
        frame_similarity=frame_similarity,
    )
    calibration["checksum"] = calibration.compute_checksum()
    return calibration


def _resolve_rate(rate: float | None, identity_count: int) -> float:
    """Returns `rate`, or the default that `identity_count` identities support, and logs if they limit it."""
    min_rate = math.ceil(1000 / (identity_count + 1)) / 1000
    requested_rate = rate or DEFAULT_FALSE_ACCEPT_RATE
    required_count = count_required_identities(requested_rate)
    if identity_count >= required_count:
        return requested_rate
    _log.warning(
        "A false-accept rate of %g needs %d people to confirm it, and %d people support %g. %s",
        requested_rate,
        required_count,
        identity_count,
        min_rate,
        "The thresholds are extrapolated." if rate else "That rate is used.",
    )
    return rate or min_rate


def _measure_operating_point(impostor_scores: np.ndarray, genuine_scores: np.ndarray, rate: float) -> dict[str, Any]:
    """Returns the threshold that one impostor pair reaches with the probability `rate`, and its true-accept rate."""
    # A new impostor pair exceeds the k-th highest of n with the probability k / (n + 1).
    rank = int(rate * (len(impostor_scores) + 1))
    if rank < 1:
        raise InputError(
            f"false_accept_rate={rate:g} needs at least {1 / rate:,.0f} pairs of images of different identities within "
            f"each modality and across them; got {len(impostor_scores):,}. Use more people, or a higher rate."
        )
    threshold = float(np.partition(impostor_scores, -rank)[-rank])
    true_accept_rate = float((genuine_scores >= threshold).mean()) if len(genuine_scores) else None
    return {"threshold": threshold, "true_accept_rate": true_accept_rate, "stranger_pairs": len(impostor_scores)}
