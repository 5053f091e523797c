"""Whole runs in one process."""

import errno
import json
import logging
import os
import shutil

import jax
import numpy as np
import pytest

import hos_jax
from hos_jax import InputError, train
from hos_jax.data.dataset import open_dataset
from hos_jax.data.provenance import Provenance
from hos_jax.inference.storage import StoredModel, read_model, save_model
from hos_jax.training import checkpoints, lease, trainer
from hos_jax.training.step import TrainState
from ish_jax.io.files import resolve_path
from tests.hos.support import TINY, create_tiny_config, flatten_values, read_metrics_file, read_weights


def test_run_writes_its_config_logs_and_results(run):
    results = json.loads((run / "results.json").read_text())
    assert (results["steps"], results["resumed_from_step"], results["recipe"], results["synthetic"]) == (
        12,
        0,
        "paper",
        True,
    )
    assert [search["name"] for search in results["searches"]] == ["visible to infrared", "infrared to visible"]
    assert results["mAP"] == results["searches"][0]["mAP"] > 0
    assert results["checkpoint"] == {"step": 12, "chosen_by": "last step"}
    assert [line["step"] for line in read_metrics_file(run)] == list(range(1, 13))
    assert json.loads((run / "config.json").read_text())["config"]["model"]["height"] == 64
    assert next((run / "tensorboard").iterdir()).stat().st_size > 1000


def test_run_resumes_with_a_corrupt_checkpoint_and_moved_data(people, run, tmp_path, caplog, capsys):
    workdir = tmp_path / "run"
    train.main(
        [
            f"--config={TINY}",
            f"--config.data.root={people}",
            "--config.max_steps=5",
            "--config.checkpoint_seconds=0",
            f"--workdir={workdir}",
        ]
    )
    assert "Synthetic people" in capsys.readouterr().out
    largest = max(
        (path for path in (workdir / "checkpoints/5").rglob("*") if path.is_file()),
        key=lambda path: path.stat().st_size,
    )
    largest.write_bytes(largest.read_bytes()[:100])
    results = hos_jax.fit(create_tiny_config(shutil.copytree(people, tmp_path / "moved")), workdir)
    assert results["resumed_from_step"] == 4
    assert "step 5 is damaged" in caplog.text
    np.testing.assert_array_equal(read_weights(workdir), read_weights(run))
    assert [line["loss"] for line in read_metrics_file(workdir)] == [line["loss"] for line in read_metrics_file(run)]


def test_workdir_of_another_config_or_dataset_is_refused(people, run, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(
        InputError, match=r"data.trial was 1 and is now 2; seed was 0 and is now 3; the training images differ"
    ):
        hos_jax.fit(create_tiny_config(people, seed=3, data__trial=2), workdir)
    with lease.lock_directory(resolve_path(workdir)), pytest.raises(InputError, match="Another trainer"):
        hos_jax.fit(create_tiny_config(people), workdir)
    shutil.rmtree(workdir / "checkpoints")
    with pytest.raises(InputError, match="no checkpoint"):
        hos_jax.fit(create_tiny_config(people), workdir)
    (workdir / "config.json").unlink()
    with pytest.raises(InputError, match="would overwrite"):
        hos_jax.fit(create_tiny_config(people), workdir)
    np.testing.assert_array_equal(read_weights(workdir), read_weights(run))


def test_repeated_nan_stops_with_its_cause_and_finite_checkpoints(people, tmp_path):
    config = create_tiny_config(people, optimizer__learning_rate=1e30, optimizer__steps=40, checkpoint_seconds=0.0)
    with pytest.raises(InputError, match="10 steps in a row gave NaN or infinity in"):
        hos_jax.fit(config, tmp_path)
    assert [line["skipped"] for line in read_metrics_file(tmp_path)][-10:] == [True] * 10
    shapes = trainer.Trainer(config, open_dataset(config.data), tmp_path).get_abstract_state
    step, state = checkpoints.Checkpoints(resolve_path(tmp_path / "checkpoints")).restore(shapes)
    assert step > 1
    assert np.isfinite(flatten_values(state)).all()


def test_full_disk_leaves_the_run_resumable(people, run, tmp_path, monkeypatch):
    workdir = shutil.copytree(run, tmp_path / "run")

    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(OSError, match=r"No space left on device.*results.json"):
            hos_jax.fit(create_tiny_config(people), workdir)
    checkpoint_writer = checkpoints.Checkpoints(resolve_path(workdir / "checkpoints"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", raise_disk_full)
        with pytest.raises(OSError, match=r"earlier ones are intact. No space left"):
            checkpoint_writer.save(13, {"weights": np.ones(3)})
            checkpoint_writer.wait()
    assert hos_jax.fit(create_tiny_config(people), workdir)["steps"] == 12
    np.testing.assert_array_equal(read_weights(workdir), read_weights(run))


def test_only_validation_identities_select_the_model(people, tmp_path):
    def train_on_manifest(name, shuffled):
        rng, lines = np.random.default_rng(0), ["path,identity,modality,split"]
        for modality in ("Visible", "Thermal"):
            paths = sorted((people / modality).glob("*/*"))
            names = [int(path.parent.name) for path in paths]
            names[24:] = rng.permutation(names[24:]) if shuffled else names[24:]
            for path, person in zip(paths, names, strict=True):
                lines.append(f"{path},{person},{modality},{'train' if person < 8 else 'test'}")
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
        config = create_tiny_config(
            tmp_path / f"{name}.csv", data__layout="custom", data__validation_share=0.25, validations=4
        )
        return hos_jax.fit(config, tmp_path / name)

    plain, shuffled = train_on_manifest("plain", False), train_on_manifest("shuffled", True)
    validated = {
        line["step"]: line["validation_mAP"]
        for line in read_metrics_file(tmp_path / "plain")
        if "validation_mAP" in line
    }
    assert list(validated) == [3, 6, 9, 12]
    assert plain["checkpoint"]["step"] == max(validated, key=validated.get)
    assert plain["mAP"] != shuffled["mAP"]
    np.testing.assert_array_equal(read_weights(tmp_path / "plain"), read_weights(tmp_path / "shuffled"))


def test_release_phases_resume_across_a_boundary(people, tmp_path):
    config = create_tiny_config(people, "release", optimizer__schedule="stages", optimizer__steps=23, max_steps=10)
    hos_jax.fit(config, tmp_path)
    first = read_model(tmp_path).variables["params"]
    assert not {"short_range", "hypergraph", "middle"} & set(first)
    config.max_steps = 0
    assert hos_jax.fit(config, tmp_path)["resumed_from_step"] == 10
    last = read_model(tmp_path).variables["params"]
    assert {"short_range", "hypergraph", "middle"} <= set(last)
    terms = [("ce_stripes" in line, "mric_vim" in line) for line in read_metrics_file(tmp_path)]
    assert terms == [(False, False)] * 10 + [(True, False)] * 11 + [(True, True)] * 2
    assert first["heads"]["gem_power"] != 3
    kept, before = (params["heads"]["classifier"]["kernel"].ravel() for params in (last, first))
    assert np.corrcoef(kept, before)[0, 1] > 0.5


def test_training_logs_its_devices_before_reading_data(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "hos_jax"), pytest.raises(InputError, match="No dataset"):
        hos_jax.fit(create_tiny_config(tmp_path / "missing"), tmp_path / "run")
    assert f"Devices: {jax.device_count()} x {jax.devices()[0].device_kind}" in caplog.text


def test_finished_run_is_unchanged_by_another_start(people, run, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    modified_time = (workdir / "model.safetensors").stat().st_mtime_ns
    assert hos_jax.fit(create_tiny_config(people), workdir)["resumed_from_step"] == 0
    assert json.loads((workdir / "results.json").read_text())["resumed_from_step"] == 0
    assert (workdir / "model.safetensors").stat().st_mtime_ns == modified_time


def test_last_step_competes_and_earlier_phases_do_not(people, tmp_path, monkeypatch):
    def select_step(best_step, best_value, **fields):
        config = create_tiny_config(people, data__validation_share=0.34, data__people=2, **fields)
        run_trainer = trainer.Trainer(config, open_dataset(config.data), resolve_path(tmp_path))
        best = StoredModel(config, 4, {}, Provenance(), {"step": best_step, "validation_mAP": best_value})
        save_model(tmp_path / "best.safetensors", best)
        return run_trainer.select_model(run_trainer.last_step, TrainState({}, {}, {})).origin["step"]

    def validate(_, stored):
        return stored._replace(origin=stored.origin | {"validation_mAP": 0.5})

    monkeypatch.setattr(trainer.Trainer, "_validate", validate)
    assert select_step(6, 0.4, max_steps=11) == 11
    assert select_step(6, 0.6, max_steps=11) == 6
    assert select_step(5, 0.9, optimizer__schedule="stages", optimizer__steps=23) == 23


def test_training_and_embedding_stay_in_float32_with_x64_enabled(people, tmp_path):
    with jax.enable_x64(True):
        hos_jax.fit(create_tiny_config(people, "strong", max_steps=1), tmp_path)
        model = hos_jax.load(tmp_path)
        (embeddings,) = model.embed_batches([np.zeros((56, 56, 3), np.uint8)], 1, False, True)
    assert {value.dtype for value in (embeddings, *jax.tree.leaves(model.stored.variables))} == {np.dtype("float32")}


def test_embedding_in_a_forked_process_fails_at_once(model, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(InputError, match="forked process"):
        model.embed(np.zeros((8, 8), np.uint8), "visible")
