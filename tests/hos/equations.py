"""Reference implementations of the paper recipe's equations: one image at a time, in float64 NumPy."""

import itertools

import numpy as np


def softmax(x):
    return np.exp(x - x.max(-1, keepdims=True)) / np.exp(x - x.max(-1, keepdims=True)).sum(-1, keepdims=True)


def l2_normalize(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def whiten(nodes, gamma, beta, group_size):
    whitened_groups = []
    for group in np.split(nodes, nodes.shape[1] // group_size, 1):
        covariance = np.atleast_2d(np.cov(group.T))
        sigma = np.linalg.cholesky(covariance + (1e-3 * np.trace(covariance) / group_size + 1e-4) * np.eye(group_size))
        whitened_groups.append(np.linalg.solve(sigma, (group - group.mean(0)).T).T)
    return gamma * np.hstack(whitened_groups) + beta


def incidence_scores(psi, metric, omega):
    return psi @ np.diag(metric) @ psi.T @ omega


def step_incidence(scores, threshold):
    return (scores > threshold * np.sqrt((scores**2).mean() + 1e-6)).astype(float)


def hypergraph_convolution(nodes, incidence, edge_weights, theta):
    node_scale = np.linalg.pinv(np.diag(np.sqrt(incidence @ edge_weights)))
    edge_scale = np.linalg.pinv(np.diag(incidence.sum(0)))
    adjacency = node_scale @ incidence @ np.diag(edge_weights) @ edge_scale @ incidence.T @ node_scale
    return (np.eye(len(incidence)) - adjacency) @ nodes @ theta


def align(query, keys, values, cutoff):
    similarities = [softmax(query @ key.T / np.sqrt(query.shape[1])) for key in keys]
    return sum(np.maximum(p - cutoff * p.mean(), 0) @ value for p, value in zip(similarities, values, strict=True))


def gem(x, power):
    return (np.maximum(x, 1e-6) ** power).mean(0) ** (1 / power)


def pool_stripes(maps, stripe_count, power):
    bounds = np.arange(stripe_count + 1) * len(maps) / stripe_count
    stripes = [maps[int(np.floor(top)) : int(np.ceil(bottom))] for top, bottom in itertools.pairwise(bounds)]
    return np.array([gem(stripe.reshape(-1, maps.shape[-1]), power) for stripe in stripes])


def identity_centre(embeddings):
    embeddings = l2_normalize(embeddings)
    return l2_normalize(softmax(np.array([sum(a @ b for b in embeddings) for a in embeddings])) @ embeddings)


def centre_contrast(first, second):
    similarity = first @ second.T
    cross_entropies = -np.log(np.diag(softmax(similarity))) - np.log(np.diag(softmax(similarity.T)))
    return (cross_entropies + np.abs(first - second).sum(1) / np.sqrt(first.shape[1])).mean()


def mric_terms(groups, images_per_person):
    """`groups` holds the embeddings of the nine feature groups, in the order of `ops.Group`."""
    short_visible, _, short_infrared, long_visible, long_infrared, *middle = (
        np.array([identity_centre(samples) for samples in np.split(group, len(group) // images_per_person)])
        for group in groups
    )
    merged = map(l2_normalize, [short_visible + long_visible, short_infrared + long_infrared, sum(middle)])
    return {
        "mric_sl": centre_contrast(short_visible, short_infrared) + centre_contrast(long_visible, long_infrared),
        "mric_mid": sum(centre_contrast(*pair) for pair in itertools.combinations(middle, 2)),
        "mric_vim": sum(centre_contrast(*pair) for pair in itertools.combinations(merged, 2)),
    }


def cross_entropy(logits, labels):
    return np.mean([-np.log(softmax(sample)[..., label]).sum() for sample, label in zip(logits, labels, strict=True)])


def _iterate_anchor_distances(features, labels):
    """Yields each anchor's distances to its positives and to its negatives."""
    for anchor, label in zip(features, labels, strict=True):
        distances = np.linalg.norm(features - anchor, axis=1)
        yield distances[labels == label], distances[labels != label]


def hard_triplet(features, labels):
    anchors = _iterate_anchor_distances(features, labels)
    return np.mean([max(0, positive.max() - negative.min() + 0.3) for positive, negative in anchors])


def weighted_triplet(features, labels):
    anchors = _iterate_anchor_distances(features, labels)
    differences = np.array(
        [softmax(positive) @ positive - softmax(-negative) @ negative for positive, negative in anchors]
    )
    return np.logaddexp(0, np.sign(differences) * np.minimum(differences**2, 88)).mean()
