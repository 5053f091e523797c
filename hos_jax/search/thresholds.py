"""Thresholds whose false-accept rate holds for a query, in a gallery of any size.

A query of an absent person is falsely accepted if any of the gallery's N entries reaches the threshold. That has a
probability of at most `rate` if each entry does so with the probability `rate / N`. Calibration data is too small to
observe so rare an event, so the tail of the impostor similarities is extrapolated as a power law of the cosine
distance, which is how the volume of a small ball behaves.

People, not images, are the independent samples. Their number limits the rate that a calibration can support
(`count_required_identities`), and sets the confidence bound on the power law's exponent (`fit_score_model`).
"""

import json
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hos_jax.data.table import get_modality_name
from hos_jax.inference.model import Model
from hos_jax.inference.storage import CALIBRATION_FILE
from ish_jax.io.errors import InputError
from ish_jax.io.text import format_table

FORMAT_VERSION = 2
CONFIDENCE = 0.95  # of the one-sided bound on the exponent
# The tail is fitted on about this many pairs of identities, within these fractions of all impostor pairs.
_TAIL_IDENTITY_PAIRS, _MIN_TAIL_FRACTION, _MAX_TAIL_FRACTION = 20, 0.001, 0.1
_MIN_DISTANCE = 1e-6  # float32 cosines resolve no less
_QUANTILE_LEVELS = (np.arange(100) + 0.5) / 100
_SUMMARY_GALLERY_SIZES = (100, 10_000, 1_000_000)


def count_required_identities(false_accept_rate: float) -> int:
    """Returns the fewest calibration identities that support `false_accept_rate`.

    Whatever the distribution, a new person has a closer impostor than each of n others has with the probability
    1 / (n + 1). The n therefore cannot show that any threshold has a lower rate.
    """
    return math.ceil(round(1 / false_accept_rate, 6)) - 1


class Threshold(NamedTuple):
    """The minimum similarity of a match.

    `miss_rate` is the fraction of true matches below it, or None if unknown. It is the probability of missing a person
    who has one entry in the gallery, and an upper bound for a person who has more.
    """

    similarity: float
    miss_rate: float | None = None

    def format_miss_rate(self) -> str:
        """Returns the miss rate as a percentage, or "unknown"."""
        return "unknown" if self.miss_rate is None else f"{self.miss_rate:.0%}"


class Pairing(NamedTuple):
    """A kind of comparison. Each has its own thresholds, since impostors are more alike within a modality."""

    query_infrared: bool
    gallery_infrared: bool
    query_is_tracklet: bool = False
    gallery_is_tracklet: bool = False

    @property
    def modality_key(self) -> str:
        """The key of its modalities in a calibration's `pairings`."""
        return get_modality_name(self.query_infrared) if self.query_infrared == self.gallery_infrared else "across"

    def __str__(self) -> str:
        query, gallery = (
            f"{get_modality_name(infrared)} {'tracklet' if is_tracklet else 'image'}"
            for infrared, is_tracklet in (self[0::2], self[1::2])
        )
        return f"{query} to {gallery}"


class ScoreModel(NamedTuple):
    """The similarities of one `Pairing`.

    Attributes:
        tail_fraction: The fraction of impostor pairs that reach `tail_similarity`.
        tail_similarity: Where the power law starts.
        tail_exponent: k in P(1 - similarity < d) ~ d ** k.
        genuine_quantiles: Percentiles of the similarities within an identity; empty if there were none.
    """

    tail_fraction: float
    tail_similarity: float
    tail_exponent: float
    genuine_quantiles: Sequence[float] = ()

    def compute_threshold(self, pair_rate: float, scale: float = 1.0) -> Threshold:
        """Returns the threshold that an impostor pair reaches with the probability `pair_rate`.

        Args:
            pair_rate: The false-accept rate of one comparison.
            scale: The factor by which the searched similarities exceed the calibrated ones.
        """
        # Scaling moves the start of the tail and widens it.
        distance = max(1 - max(self.tail_similarity, scale * self.tail_similarity), _MIN_DISTANCE)
        exponent = self.tail_exponent * distance / (scale * (1 - self.tail_similarity))
        similarity = 1 - distance * min(pair_rate / self.tail_fraction, 1) ** (1 / exponent)
        if not self.genuine_quantiles:
            return Threshold(similarity)
        return Threshold(similarity, float(np.mean(scale * np.array(self.genuine_quantiles) < similarity)))


def fit_score_model(
    similarities: Float[np.ndarray, "queries gallery"],
    query_identities: Int[np.ndarray, " queries"],
    gallery_identities: Int[np.ndarray, " gallery"],
    excluded_mask: Bool[np.ndarray, "queries gallery"],
) -> ScoreModel:
    """Fits the tail of the impostor similarities, and summarises the genuine ones.

    Args:
        similarities: Cosines, among which at least two are between different identities.
        query_identities: A non-negative number for each row's identity.
        gallery_identities: The same for each column.
        excluded_mask: The genuine pairs that share a sighting, and so say nothing about the miss rate.

    Returns:
        The fitted model.
    """
    from scipy.special import gammaincinv

    genuine_mask = query_identities[:, None] == gallery_identities
    impostor_distances = np.maximum(1 - similarities[~genuine_mask], _MIN_DISTANCE)
    identity_pair_count = len(np.unique(query_identities)) * len(np.unique(gallery_identities)) / 2
    tail_fraction = float(np.clip(_TAIL_IDENTITY_PAIRS / identity_pair_count, _MIN_TAIL_FRACTION, _MAX_TAIL_FRACTION))
    tail_count = max(1, int(tail_fraction * len(impostor_distances)))
    nearest = np.argpartition(impostor_distances, tail_count)[: tail_count + 1]
    distances = impostor_distances[nearest].astype(np.float64)
    exponent = 1 / max(np.log(distances[-1] / distances[:-1]).mean(), _MIN_DISTANCE)  # Hill's estimator
    rows, columns = np.unravel_index(np.flatnonzero(~genuine_mask)[nearest[:-1]], genuine_mask.shape)
    identity_pairs = np.sort([query_identities[rows], gallery_identities[columns]], axis=0)
    _, pair_counts = np.unique(np.ravel_multi_index(identity_pairs, [identity_pairs.max() + 1] * 2), return_counts=True)
    # Kish's effective sample size, with all comparisons of the same two people as one cluster.
    sample_count = float(tail_count**2 / np.square(pair_counts).sum())
    # The tail's log distances are exponential, so the ratio of the true to the estimated exponent is Gamma(k) / k.
    exponent *= gammaincinv(sample_count, 1 - CONFIDENCE) / sample_count

    genuine = similarities[genuine_mask & ~excluded_mask]
    quantiles = np.quantile(genuine, _QUANTILE_LEVELS).astype(float).round(6).tolist() if len(genuine) else []
    return ScoreModel(tail_fraction, float(1 - distances[-1]), float(exponent), quantiles)


class Calibration(dict[str, Any]):
    """The record in calibration.json, from which a search derives the thresholds for its gallery.

    Its keys:
        format: 1 or 2.
        model: The model's fingerprint.
        flip: Whether embeddings were averaged with those of the mirror images.
        people: The number of identities that it was measured on.
        false_accept_rate: The maximum fraction of queries of absent people that get a match.
        pairings: For "across", "visible" and "infrared", the `threshold` that has this rate in a gallery of one image,
            its `true_accept_rate`, and the number of `stranger_pairs`. Format 1 has nothing else, and uses these
            thresholds for all galleries.
        score_models: The fields of a `ScoreModel` by `str(pairing)`. Tracklets have none if the data had no tracklets.
        frame_count: The median length of the calibration tracklets.
        frame_similarity: The mean similarity of two frames of one tracklet.
        checksum: `compute_checksum()` when it was created.
    """

    def compute_checksum(self) -> int:
        """Returns the CRC-32 of all values but `checksum`."""
        values = {name: value for name, value in self.items() if name != "checksum"}
        return zlib.crc32(json.dumps(values, sort_keys=True).encode())

    def compute_threshold(
        self, pairing: Pairing, gallery_size: int, frame_counts: Sequence[float] = ()
    ) -> Threshold | None:
        """Returns the threshold for a query, or None if `pairing` was not calibrated.

        Args:
            pairing: What is compared.
            gallery_size: The number of entries that the query is compared with, in all modalities.
            frame_counts: The length of the query and of the gallery's longest tracklet.
        """
        if self["format"] == 1:
            point = self["pairings"][pairing.modality_key]
            return None if pairing.gallery_is_tracklet else Threshold(float(point["threshold"]))
        if str(pairing) not in self["score_models"]:
            return None
        score_model = ScoreModel(**self["score_models"][str(pairing)])
        # The mean of more frames has less noise and a smaller norm, so all its cosines are proportionally higher.
        scale = math.prod(
            self._estimate_mean_norm(self["frame_count"]) / self._estimate_mean_norm(max(count, self["frame_count"]))
            for count in frame_counts
        )
        return score_model.compute_threshold(self["false_accept_rate"] / gallery_size, scale)

    def _estimate_mean_norm(self, frame_count: float) -> float:
        return math.sqrt(self["frame_similarity"] + (1 - self["frame_similarity"]) / frame_count)

    def format_summary(self) -> str:
        """Returns a table of the thresholds and miss rates for several gallery sizes."""
        rows = []
        for name, fields in self["score_models"].items():
            rows.append([name])
            for size in _SUMMARY_GALLERY_SIZES:
                threshold = ScoreModel(**fields).compute_threshold(self["false_accept_rate"] / size)
                rows[-1].append(f"{threshold.similarity:.3f} ({threshold.format_miss_rate()})")
        header = ["Threshold (miss rate) among", *(f"{size:,}" for size in _SUMMARY_GALLERY_SIZES)]
        return (
            f"On {self['people']} people, at a false-accept rate of {self['false_accept_rate']:g} for each query:\n"
            + format_table(rows, header)
        )


def _check_record(record: Calibration) -> None:
    """Raises KeyError, TypeError or ValueError if `record` is damaged."""
    if record["format"] != 1 or "checksum" in record:
        if record["checksum"] != record.compute_checksum():
            raise ValueError("wrong checksum")
        return
    thresholds = [record["pairings"][name]["threshold"] for name in ("across", "visible", "infrared")]
    if not {"model", "flip"} <= record.keys() or not np.abs([record["false_accept_rate"], *thresholds]).max() < 1.01:
        raise ValueError("a value is missing or out of range")


def read_calibration(model: Model) -> Calibration | None:
    """Returns the calibration that is stored beside `model`, or None if there is none.

    Raises:
        InputError: The file is damaged or has a newer format.
    """
    if model.directory is None or not (model.directory / CALIBRATION_FILE).exists():
        return None
    file = model.directory / CALIBRATION_FILE
    try:
        record = Calibration(json.loads(file.read_bytes()))
        if record["format"] <= FORMAT_VERSION:
            _check_record(record)
            return record
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{file} is damaged. Run python -m hos_jax.calibrate again, or pass --threshold=none."
        ) from error
    raise InputError(f"{file} has format {record['format']}, which needs a newer release of hos_jax.")
