"""The evaluate command, scoring in blocks, and results.json."""

import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest

import hos_jax
from hos_jax import InputError, evaluate
from hos_jax.data.table import ImageTable, Row, create_bidirectional_protocols
from hos_jax.scoring import evaluation, metrics
from hos_jax.scoring.results import format_results
from tests.hos.equations import l2_normalize


def run_evaluate(tmp_path, *arguments):
    """Returns the counts of the visible-to-infrared protocol: identities, queries, unmatched queries, gallery size."""
    evaluate.main([*arguments, f"--out={tmp_path}/scores.json"])
    scores = json.loads((tmp_path / "scores.json").read_text())["searches"][0]
    return [scores[key] for key in ("identities", "queries", "unmatched_queries", "gallery_images")]


def test_evaluate_reproduces_training_scores_and_keeps_earlier_results(model, run, people, tmp_path, capsys):
    workdir, before = shutil.copytree(run, tmp_path / "run"), json.loads((run / "results.json").read_text())
    evaluate.main([f"--model={workdir}", "--rerank=aim"])
    after = json.loads((workdir / "results.json").read_text())
    assert after["searches"] == before["searches"]
    assert (after["steps"], after["reranking"], len(after["reranked"])) == (12, "aim", 2)
    assert after["earlier"] == [before]
    assert "Re-ranked by aim" in capsys.readouterr().out

    # In both directions, each image is embedded as its own modality.
    visible, infrared = (model.embed(sorted((people / name).glob("*/*"))[18:], name) for name in ("Visible", "Thermal"))
    ids, distances = np.arange(18) // 3, 1 - visible @ infrared.T
    expected = [hos_jax.score(matrix, ids, ids).mAP for matrix in (distances, distances.T)]
    assert [scores["mAP"] for scores in after["searches"]] == pytest.approx(expected)


def test_evaluate_scores_all_of_new_data_and_prints_counts(run, unseen_dataset, tmp_path, capsys):
    root = shutil.copytree(unseen_dataset, tmp_path / "data")
    shutil.rmtree(root / "infrared/1000")
    for modality in ("visible", "infrared"):
        (root / modality / "1001").rename(root / modality / "-1")
    assert run_evaluate(tmp_path, f"--model={run}", f"--data={root}") == [19, 54, 6, 57]
    output = capsys.readouterr().out
    assert re.search(r"Identities +Queries +Unmatched +Gallery\nvisible to infrared .* 19 +54 +6 +57\n", output)
    assert "left out of the scores" in output


def test_evaluate_refuses_training_identities(run, people, tmp_path):
    for root in (people, shutil.copytree(people, tmp_path / "copy")):
        with pytest.raises(InputError, match="train"):
            run_evaluate(tmp_path, f"--model={run}", f"--data={root}", "--trial=2")


def test_evaluate_does_not_need_training_images(run, people, tmp_path):
    root = shutil.copytree(people, tmp_path / "copy")
    shutil.rmtree(root / "Visible/0000")
    (root / "Thermal/0001/0.jpg").write_text("not an image")
    assert run_evaluate(tmp_path, f"--model={run}", f"--data={root}") == [6, 18, 0, 18]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "manifest.csv", "annotations.json"])
def test_evaluate_refuses_to_overwrite_other_file_before_scoring(name, run, tmp_path, monkeypatch):
    workdir = shutil.copytree(run, tmp_path / "run")
    (workdir / "manifest.csv").write_text("path,identity,modality\n")
    (workdir / "annotations.json").write_text('{"data": [1, 2]}')
    content = (workdir / name).read_bytes()
    monkeypatch.setattr(evaluation, "evaluate", None)
    with pytest.raises(InputError, match="is not a results file"):
        evaluate.main([f"--model={workdir}", f"--out={workdir / name}"])
    assert (workdir / name).read_bytes() == content


def test_summary_names_step_that_validation_selected_and_accepts_results_without_counts(run):
    results = json.loads((run / "results.json").read_text())
    results["checkpoint"] = {"step": 7, "chosen_by": "validation", "validation_mAP": 0.5}
    for scores in results["searches"]:
        del scores["identities"], scores["unmatched_queries"]
    summary = format_results(results)
    assert "weights of step 7" in summary
    assert re.search(r"visible to infrared .*\.\d +18 +18\n", summary)


@pytest.mark.parametrize("identity_count", [2, 1000])
def test_score_protocol_equals_dense_scores_without_allocating_distance_matrix(identity_count, monkeypatch):
    image_count, rng = 2000, np.random.default_rng(0)
    identities = (np.arange(2 * image_count) // 2 % identity_count).astype(str)
    table = ImageTable.from_rows(Row("", name, "", bool(index % 2), "test") for index, name in enumerate(identities))
    embeddings = l2_normalize(rng.standard_normal((len(identities), 8), np.float32))
    embedding_table = evaluation.EmbeddingTable(np.arange(len(identities)), embeddings)
    expected = hos_jax.score(1 - embeddings[::2] @ embeddings[1::2].T, identities[::2], identities[1::2])
    monkeypatch.setattr(evaluation, "_BLOCK_SIZE", 1 << 16)
    monkeypatch.setattr(metrics, "_CHUNK_SIZE", 1 << 15)
    tracemalloc.start()
    try:
        actual = evaluation.score_protocol(create_bidirectional_protocols(table)[0], table, embedding_table)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (actual["mAP"], actual["mINP"]) == pytest.approx((expected.mAP, expected.mINP), abs=1e-6)
    assert peak_bytes < 4 * image_count**2 / 2
