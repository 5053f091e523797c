"""results.json, and the score table that the commands print from it."""

import json
from typing import Any

from etils import epath

from ish_jax.io.errors import InputError
from ish_jax.io.files import compute_record_digest, write_json
from ish_jax.io.text import escape_control_characters, format_table

Results = dict[str, Any]
ProtocolScores = dict[str, Any]  # one entry of results["searches"]

RESULTS_FILE = "results.json"
SYNTHETIC_NOTE = "Synthetic people (these scores say nothing about real images)"
UNMATCHED_NOTE = "Unmatched queries have no match in the gallery, and are left out of the scores."
# The column title and the key in `ProtocolScores` of each count.
COUNT_COLUMNS = {
    "Identities": "identities",
    "Queries": "queries",
    "Unmatched": "unmatched_queries",
    "Gallery": "gallery_images",
}
_REPORTED_RANKS = (1, 5, 10, 20)
# The column title and the key in the result of `get_metrics` of each metric.
METRIC_COLUMNS = {f"Rank-{rank}": f"rank{rank}" for rank in _REPORTED_RANKS} | {"mAP": "mAP", "mINP": "mINP"}
SCORE_HEADERS = ("", *METRIC_COLUMNS, *COUNT_COLUMNS)
_CONDITION_KEYS = ("data", "flip", "precision", "checkpoint", "reranking")


def compute_scores_digest(results: Results) -> str:
    """Returns the value of the key `scores_sha256`, which covers what `table` reuses from a finished run."""
    return compute_record_digest({key: results.get(key) for key in ("searches", "synthetic")})


def read_results_history(file: epath.Path) -> list[Results]:
    """Returns every result in `file` from oldest to newest, or an empty list if the file does not exist.

    Raises:
        InputError: If the file exists and is not a results file, and so must not be overwritten.
    """
    if not file.exists():
        return []
    try:
        latest = json.loads(file.read_text())
        history = [*latest.pop("earlier", []), latest]
        is_valid = all(results.keys() >= {"searches", *_CONDITION_KEYS} for results in history)
    except (ValueError, AttributeError, TypeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise InputError(f"{file} is not a results file, and was left unchanged. Move it, or pass another --out.")
    return history


def save_results(file: epath.Path, results: Results) -> None:
    """Writes `results` to `file`. Results that it holds for other data or options move under the key `earlier`."""
    history = read_results_history(file)
    if history:
        latest = history[-1]
        training_keys = ["steps", "resumed_from_step"]
        if latest["data"] == results["data"]:
            training_keys.append("untrained_rank1")
        earlier = [old for old in history if any(old[key] != results[key] for key in _CONDITION_KEYS)]
        results = {key: latest[key] for key in training_keys if key in latest} | results | {"earlier": earlier}
    write_json(file, results, private=False)


def get_metrics(scores: ProtocolScores) -> dict[str, float]:
    """Returns the fractions under `METRIC_COLUMNS`, by key."""
    rank_metrics = {f"rank{rank}": scores["cmc"][rank - 1] for rank in _REPORTED_RANKS}
    return rank_metrics | {"mAP": scores["mAP"], "mINP": scores["mINP"]}


def create_score_rows(protocol_scores: list[ProtocolScores]) -> list[list[Any]]:
    """Returns the cells under `SCORE_HEADERS`: the name, percentages and counts of each protocol."""
    rows = []
    for scores in protocol_scores:
        fractions = get_metrics(scores).values()
        counts = (scores.get(key) for key in COUNT_COLUMNS.values())  # Files from release 0.1 lack two of them.
        rows.append([scores["name"], *(100 * fraction for fraction in fractions), *counts])
    return rows


def format_results(results: Results) -> str:
    """Returns the plain-text summary of `results` that `train` and `evaluate` print."""
    data, checkpoint = results["data"], results["checkpoint"]
    title = escape_control_characters(data["root"])
    if data["layout"] == "regdb":
        title += f", trial {data['trial']}"
    lines = [SYNTHETIC_NOTE if results["synthetic"] else title, _format_score_table(results["searches"])]
    if any(scores.get("unmatched_queries") for scores in results["searches"]):
        lines.append(UNMATCHED_NOTE)
    if checkpoint.get("chosen_by") == "validation":
        lines.append(f"These are the weights of step {checkpoint['step']}, which had the best validation mAP.")
    if "untrained_rank1" in results:
        lines.append(f"Before training, Rank-1 was {100 * results['untrained_rank1']:.1f}.")
    if results["reranking"]:
        lines.append(f"\nRe-ranked by {results['reranking']} (not comparable with plain scores)")
        lines.append(_format_score_table(results["reranked"]))
    return "\n".join(lines)


def _format_score_table(protocol_scores: list[ProtocolScores]) -> str:
    return format_table(create_score_rows(protocol_scores), SCORE_HEADERS, float_format=".1f")
