"""The default encoders of format versions 1 and 2. They are only loaded, so that stored indexes keep their codes."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from ish_jax.data.sets import Sets, get_set_sizes
from ish_jax.learners.classifier import SetClassifier
from ish_jax.learners.codes import compute_squared_distances, to_signs
from ish_jax.learners.encoder import Encoding
from ish_jax.learners.hybrid import HybridEncoder, Signals


def quantize_probabilities(
    probabilities: Float[np.ndarray, "sets classes"], codewords: Float[np.ndarray, "classes bits"]
) -> Bool[np.ndarray, "sets bits"]:
    """Returns codes whose distance to each codeword approximates the expected distance under `probabilities`.

    Bits are rounded one at a time. Each compensates for the others' rounding error, projected onto the codewords.
    """
    coupling = codewords.T @ codewords
    codes = codewords.T @ probabilities.T
    error = np.zeros_like(codes)
    for bit in 2 * list(range(len(coupling))):
        rounded = to_signs(codes[bit] - coupling[bit] @ error / coupling[bit, bit])
        error[bit] += rounded - codes[bit]
        codes[bit] = rounded
    return codes.T > 0


@dataclass(frozen=True)
class CodewordEncoder(SetClassifier):
    """Format version 1: every set gets a code near the codewords of the training classes."""

    codewords: Float[np.ndarray, "classes bits"]

    def encode(self, sets: Sets, side: str) -> Encoding:
        """Gives a query its likeliest class's codeword, and a database set its quantized probabilities."""
        scores = self.compute_scores(sets)
        probabilities = self.compute_probabilities(scores, get_set_sizes(sets))
        if side == "query":
            return Encoding(self.codewords[scores.argmax(1)] > 0, probabilities)
        return Encoding(quantize_probabilities(probabilities, self.codewords), probabilities)


@dataclass(frozen=True)
class RadiusHybridEncoder(HybridEncoder):
    """Format version 2: membership follows the distance to the nearest class mean in the embedding.

    For a set of n points, the squared radius of a class is `set_radius + point_radius / n`, and up to 2.5 times that
    if the classifier is confident.
    """

    set_radius: float
    point_radius: float

    def compute_membership(self, signals: Signals) -> Float[np.ndarray, " sets"]:
        """Returns 1 within the squared radius of a training class, falling to 0 at 1.5 times it."""
        distances = compute_squared_distances(signals.embeddings, self.class_means).min(1)
        factors = np.interp(signals.probabilities.max(1), (0.7, 0.98), (1.0, 2.5))
        ratios = distances / (factors * (self.set_radius + self.point_radius / signals.sizes))
        return np.interp(ratios, [1, 1.5], [1, 0])
