"""Groups tracks that show one person, from their embeddings. See docs/tracks.md.

Axes: T tracks, G groups of tracks, D embedding values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from scipy.special import stdtrit
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from hos_jax.data.tracks import Track

# The chance that a track's best unrelated candidate on one sensor would be linked, if scores were normal.
_FALSE_LINK_RATE = 0.03
_SAME_SENSOR_MARGIN = 3.0  # in deviations. Two people on one sensor share its light and background.
_WHITENED_RANK = 256
_MAX_SCORE, _FORBIDDEN_DISTANCE = 1e3, 1e15


class Links(NamedTuple):
    """The result of `link_tracks`.

    Attributes:
        groups: (T,) integers that are equal for the tracks of one person.
        scores: (T,) each track's best score with another of its group, in standard deviations above unrelated tracks.
            NaN for a track that was not linked.
    """

    groups: np.ndarray
    scores: np.ndarray


def link_tracks(tracks: Sequence[Track], embeddings: Sequence[np.ndarray]) -> Links:
    """Joins broken tracks on each sensor, and then links the results across sensors.

    Tracks with equal identities are always linked. Tracks with different identities, and those that overlap in time on
    one sensor, never are.

    Args:
        tracks: The T tracks.
        embeddings: For each track, (images, D) embeddings of some of its images.
    """
    _, sensors = np.unique([repr(track.sensor) for track in tracks], return_inverse=True)
    identities = np.array([track.identity for track in tracks])
    is_labelled = (identities != "")[:, None] & (identities != "")
    required = is_labelled & (identities[:, None] == identities)
    forbidden = (is_labelled | find_overlaps(tracks)) & ~required

    groups, link_scores = np.arange(len(tracks)), np.full(len(tracks), np.nan)
    for across_sensors in (False, True):
        order = groups.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        members, group_sensors = np.split(order, starts[1:]), sensors[order[starts]]
        features = _compute_features([np.concatenate([embeddings[i] for i in m]) for m in members], group_sensors)
        scores, margins = _compute_scores(features, group_sensors)
        is_required, is_forbidden = (
            np.logical_or.reduceat(np.logical_or.reduceat(mask[order], starts)[:, order], starts, 1)
            for mask in (required, forbidden)
        )
        distances = np.where(is_forbidden, _FORBIDDEN_DISTANCE, _MAX_SCORE - margins)
        distances[is_required] = 0
        if not across_sensors:
            distances[group_sensors[:, None] != group_sensors] = _FORBIDDEN_DISTANCE
        clusters = _cluster(distances, _MAX_SCORE)
        is_link = (clusters[:, None] == clusters) & ~is_required
        link_scores = np.fmin(link_scores, np.fmax.reduce(np.where(is_link, scores, np.nan), 1)[groups])
        groups = clusters[groups]
    return Links(groups, link_scores)


def find_overlaps(tracks: Sequence[Track]) -> np.ndarray:
    """Returns a (T, T) mask of the pairs of different tracks that are in one video of one sensor at the same time."""
    _, recordings = np.unique([repr((track.sensor, track.video)) for track in tracks], return_inverse=True)
    starts, stops = np.array([(track.start, track.stop) for track in tracks]).T
    overlaps = (recordings[:, None] == recordings) & (starts[:, None] <= stops) & (starts <= stops[:, None])
    np.fill_diagonal(overlaps, False)
    return overlaps


def _compute_features(embeddings: Sequence[np.ndarray], sensors: np.ndarray) -> np.ndarray:
    """Returns (G, D) unit vectors without each sensor's mean, and with pose and common looks suppressed."""
    means = np.stack([values.mean(0) for values in embeddings])
    residuals = np.concatenate([values - mean for values, mean in zip(embeddings, means, strict=True)])
    for sensor in np.unique(sensors):
        means[sensors == sensor] -= means[sensors == sensor].mean(0)
    deviations = np.sqrt(means.var(0) + residuals.var(0)) + 1e-12
    features = normalize(_whiten(means / deviations, residuals / deviations, _WHITENED_RANK))
    return normalize(_whiten(features, features, min(_WHITENED_RANK, len(features) / 3)))


def _whiten(features: np.ndarray, samples: np.ndarray, rank: float) -> np.ndarray:
    """Shrinks `features` along the directions that hold about `1 / rank` or more of the variance of `samples`."""
    total = np.square(samples).sum()
    if not total:
        return features
    _, values, axes = randomized_svd(samples, min(_WHITENED_RANK, *samples.shape), n_iter=2, random_state=0)
    return features + (features @ axes.T * ((1 + rank * values**2 / total) ** -0.5 - 1)) @ axes


def _compute_scores(features: np.ndarray, sensors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns (G, G) standardized similarities with a diagonal of NaN, and the margins by which they justify a link."""
    scores = features @ features.T
    np.fill_diagonal(scores, np.nan)
    margins = np.zeros_like(scores)
    members = [np.flatnonzero(sensors == sensor) for sensor in np.unique(sensors)]
    for number, rows in enumerate(members):
        for columns in members[number:]:
            block = scores[np.ix_(rows, columns)]
            if np.isnan(block).all():
                continue
            # Most pairs are of two people, so the median and the median deviation describe unrelated tracks.
            block -= np.nanmedian(block)
            block = (block / (1.4826 * np.nanmedian(np.abs(block)) + 1e-6)).clip(-_MAX_SCORE / 4, _MAX_SCORE / 4)
            # Student's t, since few pairs estimate the deviation poorly. The median uses about a third of them.
            degrees = max(1, (len(rows) - 1) * (len(columns) - 1) / 3)
            margin = block + stdtrit(degrees, _FALSE_LINK_RATE / max(block.shape))
            if rows is columns:
                margin -= _SAME_SENSOR_MARGIN
            else:  # A pair loses what its tracks' best candidates lead it by.
                margin -= (block.max(1, keepdims=True) + block.max(0)) / 2 - block
            for matrix, values in ((scores, block), (margins, margin)):
                matrix[np.ix_(rows, columns)], matrix[np.ix_(columns, rows)] = values, values.T
    return scores, margins


def _cluster(distances: np.ndarray, threshold: float) -> np.ndarray:
    """Returns labels from 0, by average linkage. One forbidden pair outweighs all other pairs of two clusters."""
    if len(distances) == 1:
        return np.zeros(1, int)
    tree = hierarchy.linkage(squareform(distances, checks=False), "average")
    return hierarchy.fcluster(tree, threshold, "distance") - 1
