"""The table command: its rows, paired intervals, output formats and timings."""

import csv
import io
import json
import re
import shutil
import types

import numpy as np
import pytest
import scipy.stats

from hos_jax import InputError, load_config, table
from hos_jax.config import DataConfig
from hos_jax.data.layouts.benchmarks import create_sysu_protocols
from hos_jax.data.table import ImageTable, Row
from hos_jax.experiments import cost, formats
from hos_jax.experiments.comparison import add_differences, compute_paired_difference
from hos_jax.experiments.custom_rows import load_custom_rows
from hos_jax.experiments.runner import _get_directory_name
from hos_jax.experiments.tables import PUBLISHED_SCORES, TABLES, select_rows
from hos_jax.scoring.results import COUNT_COLUMNS, METRIC_COLUMNS
from tests.hos.support import TINY, create_tiny_config


def write_config(directory, rows):
    """Writes the tiny config with a `get_rows` that returns the expression `rows`, and returns the file's name."""
    imports = "from hos_jax import LossTerm\nfrom tests.hos.tiny import get_config"
    (directory / "mine.py").write_text(f"{imports}\ndef get_rows():\n    return {rows}\n")
    return str(directory / "mine.py")


def create_content(scores_by_label):
    """Returns the content of a table with one run for each seed, in which the first row is the baseline."""
    costs = dict.fromkeys(
        ["parameters", "embedding_flops", "training_flops", "training_seconds", "embedding_seconds"], 6
    )
    rows = []
    for label, scores in scores_by_label.items():
        protocol = dict.fromkeys(METRIC_COLUMNS.values(), scores) | dict.fromkeys(COUNT_COLUMNS.values(), (5,))
        searches = [{"name": "a_b", "paper": "", **protocol}]
        rows.append({"row": label, "label": label, "synthetic": False, "searches": searches, **costs})
    add_differences(rows, rows[0]["row"], trial_count=1)
    return {"trials": [1], "seeds": list(range(len(scores))), "baseline": rows[0]["row"], "rows": rows}


def test_table_trains_each_trial_once_and_reports_counts_and_warm_times(people, run, tmp_path, capsys, monkeypatch):
    shutil.copytree(run, tmp_path / "full/trial1-seed0")
    arguments = [f"--config={TINY}", f"--config.data.root={people}", f"--workdir={tmp_path}"]
    table.main(arguments)
    score_tables, _ = capsys.readouterr().out.split("| cost")
    scores = [100 * json.loads(file.read_text())["mAP"] for file in tmp_path.glob("full/trial[12]-seed0/results.json")]
    expected_row = rf"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}.*94.7 / 90.4 \| +6 \| +18 \| +0 \| +18 \|"
    assert re.search(expected_row, score_tables)
    assert "synthetic people, 2 runs" in score_tables

    for workdir in tmp_path.glob("full/trial*"):  # as if compilation had taken 1,000 seconds
        steps = [{"step": step, "seconds": 1000 if step == 1 else 0.5} for step in range(1, 13)]
        (workdir / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
        results = json.loads((workdir / "results.json").read_text())
        (workdir / "results.json").write_text(json.dumps(results | {"embedding_seconds": 1000}))
    monkeypatch.setattr("hos_jax.experiments.runner.fit", None)
    table.main([*arguments, "--table=2", "--rows=7"])
    assert capsys.readouterr().out.startswith(score_tables)
    (summary,) = json.loads((tmp_path / "table-2.json").read_text())["rows"]
    assert summary["training_seconds"] == 6
    assert 0 < summary["embedding_seconds"] < 100


def test_warm_training_time_omits_compilation_and_keeps_each_phase_step_time():
    step_seconds = [60] + [1] * 49 + [90] + [3] * 19
    assert cost.estimate_warm_training_seconds(step_seconds) == pytest.approx(50 * 1 + 20 * 3)


def test_warm_embedding_time_omits_first_call_and_scales_to_image_count(monkeypatch):
    call_seconds = []

    def embed_decoded(images, *_):
        call_seconds.append(0.01 * len(images) if call_seconds else 60)

    monkeypatch.setattr(cost, "time", types.SimpleNamespace(perf_counter=lambda: sum(call_seconds)))
    model = types.SimpleNamespace(height=4, width=2, embed_decoded=embed_decoded)
    assert cost.measure_warm_embedding_seconds(model, 5000) == pytest.approx(50)


def test_ablation_rows_enable_their_modules_whatever_the_base_config():
    all_modules = create_tiny_config()
    no_modules = select_rows(TABLES["2"], ["stripes"])[0].apply(all_modules)
    assert not no_modules.model.sle
    assert all_modules == create_tiny_config()
    for name in TABLES.keys() - {"1", "A"}:
        for variant in TABLES[name]:
            assert variant.apply(no_modules) == variant.apply(all_modules)


def test_table_trains_custom_rows_and_writes_each_format(people, run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jax.clear_caches", lambda: None)  # Both rows have the same programs.
    shutil.copytree(run, tmp_path / "full/trial1-seed0")
    config_file = write_config(
        tmp_path, '{"Default": {}, "Unused": {"model.sle": False}, "Low, slow": {"optimizer.learning_rate": 1e-4}}'
    )
    arguments = [f"--config={config_file}", f"--config.data.root={people}", f"--workdir={tmp_path}", "--trials=1"]
    table.main([*arguments, '--rows="Low, slow"', "--baseline=Default", "--format=csv"])
    output = capsys.readouterr().out
    assert output == (tmp_path / "table-custom.csv").read_text()
    records = list(csv.DictReader(io.StringIO(output)))
    assert [record["row"] for record in records] == ["Default", "Default", "Low, slow", "Low, slow"]
    baseline, changed = (
        json.loads((tmp_path / name / "trial1-seed0/results.json").read_text())["searches"][0]
        for name in ("full", "learning_rate=0.0001")
    )
    for rank in (1, 5, 10, 20):
        assert float(records[2][f"rank{rank}"]) == pytest.approx(100 * changed["cmc"][rank - 1], abs=1e-4)
    assert float(records[2]["mAP_difference"]) == pytest.approx(100 * (changed["mAP"] - baseline["mAP"]), abs=1e-4)
    assert records[2]["mAP_difference_low"] == records[0]["mAP_difference"] == ""
    for suffix in ("md", "tex"):
        assert "from Default (one run gives no interval)" in (tmp_path / f"table-custom.{suffix}").read_text()


def test_whole_config_row_keeps_command_line_overrides(tmp_path):
    config_file = write_config(tmp_path, '{"Strong": get_config("strong")}')
    overrides = ["--config.data.root=cameras", "--config.max_steps=3"]
    base_config = load_config(config_file, overrides)
    (row,) = load_custom_rows(config_file, base_config)
    expected = load_config(f"{config_file}:strong", overrides)
    expected.name = base_config.name
    assert row.apply(base_config) == expected
    assert load_custom_rows(TINY, base_config) == []


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("[]", "must return a dictionary"),
        ("1 / 0", "line 4: ZeroDivisionError"),
        ('{"A": {}, "B": 3}', "row 'B': expected a dictionary of changes"),
        ('{"A": {"model.slee": False}}', "no field model.slee"),
        ('{"A": {"model.sle": "false"}}', "expected a value of type bool"),
        ('{"A": {"model.stripes": -1}}', "must be at least 0"),
        ('{"A": {"data.split_seed": 1}}', "must be equal in all rows"),
        ('{"A": {"model.recipe": "strong"}}', "whole Config"),
        ('{f: {"loss.terms": [LossTerm("t", f)]} for f in (min, max)}', "objects with the same name in loss.terms"),
        ('{"B": {}}', "has no row 'A'. Its rows are 'B'"),
    ],
)
def test_invalid_custom_rows_are_rejected_before_training(rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        table.main([f"--config={write_config(tmp_path, rows)}", "--baseline=A", f"--workdir={tmp_path}/runs"])
    assert not (tmp_path / "runs").exists()


def test_row_directory_is_a_digest_if_changes_are_not_a_file_name():
    names = {_get_directory_name(create_tiny_config(weights=path), {"weights": path}) for path in ("../a", "../b")}
    assert len(names) == 2
    assert all(re.fullmatch("row-[0-9a-f]{12}", name) for name in names)


@pytest.mark.parametrize("trial_count", [1, 3])
def test_paired_interval_equals_t_test_over_trial_means_or_seeds(trial_count):
    scores, baseline_scores = np.random.default_rng(0).random((2, 6))
    samples = [values.reshape(3, 2).mean(1) if trial_count == 3 else values for values in (scores, baseline_scores)]
    expected = (np.mean(scores - baseline_scores), *scipy.stats.ttest_rel(*samples).confidence_interval(0.95))
    assert compute_paired_difference(scores, baseline_scores, trial_count) == pytest.approx(expected)


def test_formats_escape_labels_and_show_intervals():
    label = r"=a|b & 5%_\input{x} λ--"
    content = create_content({"[base]": [0.5, 0.7, 0.6], label: [0.48, 0.69, 0.6]})
    markdown, latex = formats.format_markdown(content), formats.format_latex(content)
    assert "Paper's" not in markdown
    assert r"| =a\|b & 5%" in markdown
    assert markdown.count("-1.0 (-3.5, +1.5)") == len(METRIC_COLUMNS)
    assert r"{}[base] & 60.0 $\pm$ 10.0 &" in latex
    assert (
        r"{}=a\textbar{}b \& 5\%\_{\textbackslash}input\{x\} \ensuremath{\lambda}-{}- & $-$1.0 ($-$3.5, +1.5)" in latex
    )
    assert r"\caption{a\_b, difference from [base] (95\% interval over 3 seeds)}" in latex
    _, record = csv.DictReader(io.StringIO(formats.format_csv(content)))
    assert (record["row"], record["rank5_difference"]) == (f"'{label}", "-1.0")


def test_published_sysu_scores_name_existing_protocols():
    images = ImageTable.from_rows(Row("a", "1", camera, camera == "3", "test") for camera in "13")
    expected = {protocol.name for protocol in create_sysu_protocols(images, DataConfig())}
    assert {name for layout, name in PUBLISHED_SCORES if layout == "sysu"} == expected
