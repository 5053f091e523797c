"""The methods that ISH is compared with.

Each takes (n, d) training features, their (n,) classes, the code length and a random generator. It returns a function
from (m, d) features to (m, bits) real values, whose signs are the codes.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize

from ish_jax.learners.codes import compute_principal_axes, create_codewords, fit_itq_rotation, to_signs

type Projector = Callable[[np.ndarray], np.ndarray]
type Learner = Callable[[np.ndarray, np.ndarray, int, np.random.Generator], Projector]


def _fit_pca(features: np.ndarray, count: int) -> Projector:
    from sklearn.decomposition import PCA

    return (
        PCA(min(count, len(features) - 1, features.shape[1]), svd_solver="full")
        .fit(features.astype(np.float64))
        .transform
    )


def fit_lsh(features: np.ndarray, classes: np.ndarray, bits: int, rng: np.random.Generator) -> Projector:
    """Random hyperplanes through the mean (Charikar, 2002), from faiss."""
    import faiss

    rotation, center = faiss.RandomRotationMatrix(features.shape[1], bits), features.mean(0)
    rotation.init(int(rng.integers(2**31)))
    return lambda inputs: rotation.apply(inputs - center)


def fit_itq(features: np.ndarray, classes: np.ndarray, bits: int, rng: np.random.Generator) -> Projector:
    """PCA and the rotation that minimizes the quantization error (Gong and Lazebnik, 2011)."""
    project = _fit_pca(features, bits)
    rotation = fit_itq_rotation(project(features), bits, rng)
    return lambda inputs: project(inputs) @ rotation


def fit_spectral_hashing(features: np.ndarray, classes: np.ndarray, bits: int, rng: np.random.Generator) -> Projector:
    """SH: the lowest-frequency sinusoids along the principal axes (Weiss, Torralba and Fergus, 2008)."""
    project = _fit_pca(features, bits)
    low, extent = project(features).min(0), np.ptp(project(features), axis=0) + 1e-12
    frequencies = np.pi * np.arange(1, bits + 1)[:, None] / extent
    modes, axes = np.unravel_index(np.argsort(frequencies, axis=None)[:bits], frequencies.shape)
    return lambda inputs: np.cos((project(inputs) - low)[:, axes] * frequencies[modes, axes])


def fit_ssh(features: np.ndarray, classes: np.ndarray, bits: int, rng: np.random.Generator) -> Projector:
    """SSH with sequential projection learning (Wang, Kumar and Chang, 2010)."""
    center = features.mean(0)
    reduce = _fit_pca(features - center, 128)
    points = reduce(features - center)
    is_same_class = classes[:, None] == classes
    agreement = np.where(is_same_class, 1, -is_same_class.mean() / (1 - is_same_class.mean()))
    # Ten times the published step, which scores higher on sets of GIST vectors.
    step, residual, directions = 10 / np.square(points).sum(1).max(), points, []
    for _ in range(bits):
        direction = np.linalg.eigh(points.T @ agreement @ points + residual.T @ residual)[1][:, -1]
        products = np.outer(points @ direction, points @ direction)
        agreement = agreement - step * products * (products * agreement < 0)
        residual = residual - np.outer(residual @ direction, direction)
        directions.append(direction)
    return lambda inputs: reduce(inputs - center) @ np.transpose(directions)


def fit_klsh(kernel: np.ndarray, classes: np.ndarray, bits: int, rng: np.random.Generator) -> Projector:
    """KLSH: whitened sums of random examples as hyperplanes (Kulis and Grauman, 2009). `kernel` is square."""
    center = kernel.mean(0, dtype=np.float64)
    values, axes = compute_principal_axes(kernel - center - center[:, None] + center.mean(), len(kernel))
    subsets = rng.permuted(np.tile(np.arange(len(kernel)) < min(30, len(kernel) // 2), (bits, 1)), axis=1)
    weights = axes / np.sqrt(values) @ axes.T @ subsets.T
    return lambda inputs: (inputs - center) @ weights


def fit_ksh(kernel: np.ndarray, classes: np.ndarray, bits: int, rng: np.random.Generator) -> Projector:
    """KSH: each bit fits the residual of the label similarities (Liu et al., 2012)."""
    center = kernel.mean(0, dtype=np.float64)
    features = kernel - center
    covariance = features.T @ features
    covariance += (1e-4 * np.trace(covariance) / len(covariance) + 1e-12) * np.eye(len(covariance))
    residual, directions = bits * to_signs(classes[:, None] == classes), []

    def compute_smooth_cost(direction: np.ndarray) -> tuple[float, np.ndarray]:
        soft_bits = np.tanh(features @ direction / 2)
        weighted_bits = residual @ soft_bits
        return -soft_bits @ weighted_bits, -features.T @ (weighted_bits * (1 - soft_bits**2))

    def compute_binary_cost(direction: np.ndarray) -> float:
        return -to_signs(features @ direction) @ residual @ to_signs(features @ direction)

    for _ in range(bits):
        spectral_start = eigh(features.T @ residual @ features, covariance, subset_by_index=2 * [len(covariance) - 1])[
            1
        ][:, 0]
        start = spectral_start * np.sqrt(len(features))
        smoothed = minimize(compute_smooth_cost, start, jac=True, method="L-BFGS-B", options={"maxiter": 50}).x
        directions.append(min(start, smoothed, key=compute_binary_cost))
        residual -= np.outer(*2 * [to_signs(features @ directions[-1])])
    return lambda inputs: (inputs - center) @ np.transpose(directions)


def fit_ridge(features: np.ndarray, classes: np.ndarray, bits: int, rng: np.random.Generator) -> Projector:
    """Ridge regression onto well-spread class codes, with the ridge chosen by leave-one-out error."""
    from sklearn.linear_model import RidgeCV

    codewords = create_codewords(classes.max() + 1, bits, rng)
    model = RidgeCV(np.logspace(-4, 2, 13)).fit(features.astype(np.float64), codewords[classes])
    return lambda inputs: model.predict(inputs).reshape(len(inputs), bits)
