"""Trains a table's row on each trial and seed, and summarizes its scores and costs."""

import hashlib
import itertools
import json
import logging
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from hos_jax.config import Config, replace_fields, serialize_config
from hos_jax.data.combination import COMBINED_LAYOUT
from hos_jax.data.dataset import split_config
from hos_jax.experiments.cost import count_cost, estimate_warm_training_seconds, measure_warm_embedding_seconds
from hos_jax.experiments.tables import PUBLISHED_SCORES, Variant, find_changes
from hos_jax.inference.model import Model
from hos_jax.inference.storage import read_model
from hos_jax.scoring.evaluation import get_protocol_indices, open_test_dataset
from hos_jax.scoring.results import COUNT_COLUMNS, METRIC_COLUMNS, get_metrics
from hos_jax.training.logs import read_metrics
from hos_jax.training.run import fit, read_finished_results

RowSummary = dict[str, Any]  # one entry of "rows" in table-<name>.json

_log = logging.getLogger(__name__)


def run_row(
    variant: Variant, base_config: Config, directory: epath.Path, trials: Sequence[int], seeds: Sequence[int]
) -> RowSummary:
    """Trains and scores one row, reusing finished runs.

    Args:
        variant: The row.
        base_config: The config that the row changes.
        directory: The parent of the workdirs. A workdir is named by the changed fields, so tables share equal rows.
        trials: RegDB's trials.
        seeds: The seeds to train each trial with.

    Returns:
        The scores and counts of each run for each protocol, the published scores, and the model's costs. The runs are
        ordered by trial, then by seed.
    """
    config = variant.apply(base_config)
    changes = find_changes(base_config, config)
    run_results, training_seconds = [], []
    for trial, seed in itertools.product(trials, seeds):
        run_config = replace_fields(config, {"seed": seed, "data.trial": trial})
        workdir = directory / _get_directory_name(config, changes) / f"trial{trial}-seed{seed}"
        _log.info("%s, trial %d, seed %d", variant.label, trial, seed)
        run_results.append(read_finished_results(run_config, workdir) or fit(run_config, workdir))
        training_seconds.append(estimate_warm_training_seconds([step["seconds"] for step in read_metrics(workdir)]))

    # The embedding time in results.json includes compilation, so the last run's model is timed here.
    # A stored config only names a user's backbone or recipe, so those come from `config`.
    stored = read_model(workdir)
    implementations = {"model.backbone": config.model.backbone, "model.recipe": config.model.recipe}
    model = Model(stored._replace(config=replace_fields(stored.config, implementations)), config.precision)
    test_image_count = len(get_protocol_indices(open_test_dataset(model, run_config.data).protocols))
    embedding_seconds = measure_warm_embedding_seconds(model, test_image_count)
    jax.clear_caches()

    layout = config.data.layout if len(split_config(config.data)) == 1 else COMBINED_LAYOUT
    protocols = []
    for index, run_scores in enumerate(zip(*(results["searches"] for results in run_results), strict=True)):
        name = run_scores[0]["name"]
        published = {"sysu": variant.sysu, "regdb": variant.regdb}.get(layout, "") if index == 0 else ""
        if not changes:
            published = PUBLISHED_SCORES.get((layout, name), published)
        metrics = {key: [get_metrics(scores)[key] for scores in run_scores] for key in METRIC_COLUMNS.values()}
        counts = {key: [scores[key] for scores in run_scores if key in scores] for key in COUNT_COLUMNS.values()}
        protocols.append({"name": name, "paper": published, **metrics, **counts})
    return {
        "row": variant.key,
        "label": variant.label,
        "synthetic": run_results[0]["synthetic"],
        "searches": protocols,
        **count_cost(config.model)._asdict(),
        "training_seconds": float(np.mean(training_seconds)),
        "embedding_seconds": embedding_seconds,
    }


def _get_directory_name(config: Config, changes: dict[str, Any]) -> str:
    """Names a row's directory by its `changes`, or by a digest if their text is not a portable file name."""
    name = "_".join(f"{field.rpartition('.')[2]}={value}" for field, value in changes.items()) or "full"
    if re.fullmatch(r"[\w.=+-]{1,200}", name, re.ASCII):
        return name
    stored_values = flatten_dict(serialize_config(config), sep=".")
    description = json.dumps({field: stored_values[field] for field in changes})
    return f"row-{hashlib.sha256(description.encode()).hexdigest()[:12]}"


def format_mean_and_deviation(fractions: list[float]) -> str:
    """Returns the mean of `fractions` as a percentage, with the sample deviation if there are several."""
    mean = f"{100 * np.mean(fractions):.1f}"
    return f"{mean} ± {100 * np.std(fractions, ddof=1):.1f}" if len(fractions) > 1 else mean
