"""Small data, and the kernels as the equations state them, in float64."""

import numpy as np
from scipy.spatial.distance import cdist, pdist

from ish_jax import score

DIMENSION = 12
LEARNERS = {"auto": {}, "paper": {"learner": "paper"}, "unseen": {"unseen_classes": True}}


def create_blobs(count, seed, classes=4, sizes=(5, 8), first_class=0, noise=1.0):
    centers = np.random.default_rng(99).normal(size=(100, DIMENSION))
    rng, labels = np.random.default_rng(seed), first_class + np.arange(count) % classes
    sets = [centers[c] + noise * rng.normal(size=(rng.integers(sizes[0], sizes[1] + 1), DIMENSION)) for c in labels]
    return sets, labels


def compute_map(hasher, queries, database):
    codes = hasher.encode(queries[0], "query"), hasher.encode(database[0], "database")
    return score(*codes, queries[1], database[1]).mAP


def compute_structural(x, y, gamma):
    def compute_weights(points):
        mu = pdist(points).mean() if len(points) > 1 else 0
        return 1 / (cdist(points, points) <= mu).sum(1)

    a, b = compute_weights(x), compute_weights(y)
    return a @ np.exp(-gamma * cdist(x, y, "sqeuclidean")) @ b / (a.sum() * b.sum())


def compute_log_covariance(points, rho):
    dimension = points.shape[1]
    covariance = np.cov(points.T) if len(points) > 1 else np.zeros((dimension, dimension))
    values, vectors = np.linalg.eigh(covariance + rho * np.eye(dimension))
    return vectors * np.log(values) @ vectors.T
