"""Paired confidence intervals for the difference between two rows of a table."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from hos_jax.experiments.runner import RowSummary
from hos_jax.scoring.results import METRIC_COLUMNS

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """A mean difference of fractions, and its confidence interval. One pair of runs gives no interval."""

    mean: float
    low: float | None
    high: float | None


def compute_paired_difference(scores: list[float], baseline_scores: list[float], trial_count: int) -> Difference:
    """Computes Student's t interval for the mean of `scores - baseline_scores`.

    Runs of one trial share their test identities, and are not independent. With several trials, each trial's mean over
    the seeds is therefore one sample. With one trial, each seed is.

    Args:
        scores: One metric of each run, shape `[trials * seeds]`, ordered by trial.
        baseline_scores: The same metric of the baseline's runs.
        trial_count: The number of trials.

    Returns:
        The mean difference and its interval at the level `CONFIDENCE`.
    """
    differences = np.subtract(scores, baseline_scores)
    if trial_count > 1:
        differences = differences.reshape(trial_count, -1).mean(1)
    mean, sample_count = float(differences.mean()), len(differences)
    if sample_count == 1:
        return Difference(mean, None, None)
    margin = float(stdtrit(sample_count - 1, (1 + CONFIDENCE) / 2) * differences.std(ddof=1) / np.sqrt(sample_count))
    return Difference(mean, mean - margin, mean + margin)


def add_differences(summaries: list[RowSummary], baseline_key: str, trial_count: int) -> None:
    """Adds `differences`, a `Difference` as a dictionary for each metric, to the protocols of all but the baseline."""
    baseline = next(summary for summary in summaries if summary["row"] == baseline_key)
    baseline_protocols = {scores["name"]: scores for scores in baseline["searches"]}
    for summary in summaries:
        for scores in summary["searches"]:
            baseline_scores = baseline_protocols.get(scores["name"])
            if summary is not baseline and baseline_scores:
                scores["differences"] = {
                    key: compute_paired_difference(scores[key], baseline_scores[key], trial_count)._asdict()
                    for key in METRIC_COLUMNS.values()
                }
