"""Scores every method at every code length and seed."""

from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from ish_jax.config import Config
from ish_jax.evaluation.methods import BASELINES, HASHERS, BenchmarkRunner
from ish_jax.evaluation.protocols import load_protocol
from ish_jax.io.errors import InputError
from ish_jax.learners.hasher import SetHasher
from ish_jax.retrieval.metrics import Scores, score


@dataclass(frozen=True)
class Results:
    """The scores of an experiment, and the model to save."""

    scores: dict[str, dict[int, list[Scores]]]  # by method, length and seed
    model: SetHasher  # the config's learner, at the greatest length and the first seed

    def get_scores(self, method: str, bits: int, metric: str) -> np.ndarray:
        """Returns the field `metric` of `Scores` for each seed."""
        return np.array([getattr(scores, metric) for scores in self.scores[method][bits]])


def run_experiment(config: Config) -> Results:
    """Fits and scores every method of `config`. Raises `InputError` first if a setting is invalid."""
    lengths = sorted({SetHasher(bits).bits for bits in config.bits})
    if config.learner not in HASHERS:
        raise InputError(f"There is no learner {config.learner!r}; choose from {', '.join(HASHERS)}")
    for method in sorted(set(config.compare) - HASHERS.keys() - BASELINES.keys()):
        raise InputError(f"There is no method {method!r}; choose from {', '.join([*HASHERS, *BASELINES])}")
    if config.seeds < 1 or not lengths:
        raise InputError("An experiment needs at least one seed and one code length")
    create_split, metadata = load_protocol(config.data)
    scores: dict[str, dict[int, list[Scores]]] = {
        method: {bits: [] for bits in lengths} for method in (config.learner, *config.compare)
    }
    runs = [(method, bits) for method in scores for bits in lengths]
    with tqdm(total=config.seeds * len(runs), disable=None, leave=False) as progress:
        for seed in range(config.seeds):
            split = create_split(seed)
            runner = BenchmarkRunner(split, seed)
            for method, bits in runs:
                progress.set_description(f"seed {seed}, {method}, {bits} bits")
                if method in HASHERS:
                    hasher = runner.fit_hasher(method, bits)
                    codes = [hasher.encode(split.query.sets, "query"), hasher.encode(split.database.sets, "database")]
                    if seed == 0 and method == config.learner:
                        model = hasher
                else:
                    with threadpool_limits(1, user_api="blas"):
                        codes = runner.compute_baseline_codes(method, bits)
                scores[method][bits].append(score(codes[0], codes[1], split.query.labels, split.database.labels))
                progress.update()
    model.metadata = metadata
    return Results(scores, model)
