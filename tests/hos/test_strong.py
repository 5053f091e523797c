"""The `strong` recipe with the rest of the product, on a tiny random ViT."""

import json
import logging
import pickle

import jax
import numpy as np
import optax
import pytest

import hos_jax
from benchmarks import accuracy
from hos_jax import ops
from hos_jax.config import AugmentConfig, replace_fields
from hos_jax.data.augment import create_training_views
from hos_jax.data.table import ImageTable, Row
from hos_jax.inference.model import Model
from hos_jax.model.network import initialize_variables
from hos_jax.ops.device import ComputePolicy
from hos_jax.parallel.mesh import create_mesh
from hos_jax.training.adaptation import adapt_augmentation, measure_intensity_correlation
from hos_jax.training.projection import fit_projection
from hos_jax.training.schedule import get_last_step
from hos_jax.training.step import TrainStep
from hos_jax.training.trainer import create_sampler
from tests.hos.support import (
    compute_relative_error,
    create_random_batch,
    create_tiny_config,
    flatten_values,
    read_metrics_file,
    read_weights,
)

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 56, 56, 3), np.uint8)


@pytest.fixture(scope="module")
def strong_run(people, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("strong")
    hos_jax.fit(create_tiny_config(people, "strong"), workdir)
    return workdir


def test_training_keeps_the_frozen_stages(strong_run):
    stored = hos_jax.load(strong_run).stored
    initial = initialize_variables(stored.config.model, 6, 0)["params"]
    changed = {name for name in initial if compute_relative_error(stored.variables["params"][name], initial[name])}
    assert changed == {"stage3", "stage4", "heads"}


def test_final_model_keeps_a_fraction_of_the_change_to_loaded_weights(people, strong_run, tmp_path):
    for fraction in (1, 0.7):
        config = create_tiny_config(people, "strong", weights=str(strong_run), optimizer__update_fraction=fraction)
        hos_jax.fit(config, tmp_path / str(fraction))
    start, whole, part = (
        hos_jax.load(run).stored.variables["params"] for run in (strong_run, tmp_path / "1", tmp_path / "0.7")
    )
    whole_change, part_change = (flatten_values(x["stage4"]) - flatten_values(start["stage4"]) for x in (whole, part))
    assert compute_relative_error(part_change, 0.7 * whole_change) < 1e-2
    np.testing.assert_equal([part["stem"], part["heads"]], [start["stem"], whole["heads"]])


def test_loss_falls_on_a_repeated_batch():
    config = create_tiny_config(recipe="strong")
    train_step, batch = TrainStep(config, 6, ComputePolicy(cpu_forms=True)), create_random_batch(config)
    state, losses = jax.device_get(train_step.create_state(initialize_variables(config.model, 6, 0))), []
    for _ in range(12):
        state, metrics = jax.device_get(train_step.jit(create_mesh())(state, batch, np.float32(2e-3)))
        losses.append(metrics["loss"])
    assert losses[-1] < 0.5 * losses[0]


def test_resumed_run_has_identical_weights(people, strong_run, tmp_path):
    hos_jax.fit(create_tiny_config(people, "strong", max_steps=5), tmp_path)
    assert hos_jax.fit(create_tiny_config(people, "strong"), tmp_path)["resumed_from_step"] == 5
    np.testing.assert_array_equal(read_weights(tmp_path), read_weights(strong_run))


def test_run_logs_its_devices_and_duration_before_the_first_step(people, strong_run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "hos_jax")
    hos_jax.fit(create_tiny_config(people, "strong", optimizer__steps=40), tmp_path)
    assert "1 x cpu in float32" in caplog.text
    assert "Training will take about 00:" in caplog.text
    # The trial steps leave the state unchanged, and the first loss does not depend on the schedule.
    assert read_metrics_file(tmp_path)[0]["loss"] == read_metrics_file(strong_run)[0]["loss"]


def test_metric_gives_each_part_one_length_unless_the_model_predates_that(strong_run):
    stored = hos_jax.load(strong_run).stored

    def compute_part_norms(**projection):
        projection |= {"mean": np.zeros((2, 120), np.float32), "kernel": np.eye(120, dtype=np.float32)}
        model = Model(stored._replace(variables=stored.variables | {"projection": projection}))
        return np.linalg.norm(model.embed(IMAGES, "visible").reshape(3, 5, 24), axis=-1)

    np.testing.assert_allclose(compute_part_norms(**stored.variables["projection"]), 5**-0.5, rtol=1e-5)
    assert compute_part_norms().std() > 0.01


def test_export_and_pickle_give_the_projected_embeddings(strong_run, tmp_path):
    model = hos_jax.load(strong_run)
    hos_jax.export_model(model, tmp_path)
    program = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    visible, infrared = (model.embed(list(IMAGES), modality) for modality in ("visible", "infrared"))
    assert visible.shape == (3, model.dimension) == (3, 40)
    assert np.abs(visible - infrared).max() > 1e-3  # each modality has its own mean
    np.testing.assert_allclose(program.call(IMAGES, True), infrared, atol=1e-4)
    for copy in (hos_jax.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert copy.fingerprint == model.fingerprint
        np.testing.assert_array_equal(copy.embed(list(IMAGES), "visible"), visible)


def test_fingerprint_covers_the_heads_layout(strong_run):
    stored = hos_jax.load(strong_run).stored
    other = stored._replace(config=replace_fields(stored.config, {"model.backbone": "vit_base"}))
    assert Model(other).fingerprint != Model(stored).fingerprint


def test_search_calibration_and_report(strong_run, unseen_dataset):
    model = Model(hos_jax.load(strong_run).stored)
    gallery = hos_jax.Gallery(model)
    gallery.add(unseen_dataset / "infrared")
    query = next((unseen_dataset / "infrared").glob("*/*.jpg"))
    (result,) = gallery.search(query, "infrared", top=2)
    assert result.matches[0].similarity == pytest.approx(1, abs=2**-10)  # an index stores float16
    assert hos_jax.calibrate_threshold(model, unseen_dataset, 0.05)["people"] == 20
    assert "strong recipe" in hos_jax.report_html(model)


def test_fine_tuning_fits_a_new_projection(people, strong_run, tmp_path):
    hos_jax.fit(create_tiny_config(people, "strong", weights=str(strong_run), max_steps=2), tmp_path)
    tuned, original = (hos_jax.load(path).stored.variables for path in (tmp_path, strong_run))
    assert 0 < compute_relative_error(tuned["params"]["stage4"], original["params"]["stage4"]) < 0.01
    assert compute_relative_error(tuned["projection"]["mean"], original["projection"]["mean"]) > 0


def test_the_papers_modules_train_on_the_token_grid():
    modules = {"model__sle": True, "model__hypergraph": True, "model__fusion": "attention", "loss__mric_mid": True}
    config = create_tiny_config(recipe="strong", model__transformer_blocks=1, model__hyperedges=4, **modules)
    train_step = TrainStep(config, 6, ComputePolicy())
    state = train_step.create_state(initialize_variables(config.model, 6, 0))
    state, metrics = train_step.jit(create_mesh())(state, create_random_batch(config), np.float32(0.01))
    assert not metrics["skipped"] and metrics["mric_mid"] > 0
    first_moments = optax.tree.get(state.optimizer, "mu")
    assert all(first_moments[name]["gate"].any() for name in ("short_range", "long_range", "hypergraph", "middle"))


def test_accelerator_bfloat16_gradients_match_float32():
    config = create_tiny_config(recipe="strong")
    variables, batch = initialize_variables(config.model, 6, 0), create_random_batch(config)

    def compute_gradients(policy):
        train_step = TrainStep(config, 6, policy)
        state, _ = train_step.jit(create_mesh())(train_step.create_state(variables), batch, np.float32(0))
        return flatten_values(optax.tree.get(state.optimizer, "mu"))

    assert 0 < compute_relative_error(*map(compute_gradients, (ComputePolicy(True), ComputePolicy(False, True)))) < 5e-2


def test_batch_shrinks_to_a_small_dataset():
    table = ImageTable.from_rows(Row(str(index), str(index % 5), "", index >= 5, "train") for index in range(10))
    assert sorted(create_sampler(hos_jax.load_config("custom"), table)(0).labels) == [0, 1, 2, 3, 4]


def test_schedule_grows_with_the_data():
    config = hos_jax.load_config("custom:small")
    assert get_last_step(config, 10) == config.optimizer.min_steps
    assert get_last_step(config, 2000) == 2 * get_last_step(config, 1000)


@pytest.mark.parametrize(("related", "invert"), [(True, 0.0), (False, 0.5)])
def test_augmentation_adapts_to_the_cameras(related, invert):
    rng = np.random.default_rng(0)
    visible, unrelated = rng.integers(0, 200, (2, 60, 16, 1, 1)).repeat(2, 2).repeat(8, 3).repeat(3, 4)
    images = np.concatenate([visible, visible // 2 + rng.integers(0, 50, visible.shape) if related else unrelated])
    table = ImageTable.from_rows(Row(str(index), str(index % 60), "", index >= 60, "train") for index in range(120))
    correlation = measure_intensity_correlation(table, images.astype(np.uint8))
    assert adapt_augmentation(AugmentConfig(invert=0.5, adaptive=True), correlation).invert == invert


def test_gray_augmentation_flips_both_images_of_a_pair_together():
    images = np.zeros((400, 4, 4, 3), np.uint8)
    images[:, :, 0] = (200, 100, 50)
    seeds = np.random.default_rng(0).integers(0, 2**32, (400, 2), np.uint32)
    config = AugmentConfig(padding=0, erase=0.0, kind="gray")
    visible, _, infrared = np.asarray(create_training_views(images, images, seeds, config))
    flipped = [view[:, 0, :, 0].argmax(1) == 3 for view in (visible, infrared)]
    np.testing.assert_array_equal(*flipped)
    assert flipped[0].mean() == pytest.approx(0.5, abs=0.1)
    is_colour = np.isclose(visible[:, 0, :, 2].max(1), (50 / 255 - 0.406) / 0.225, atol=1e-4)
    assert is_colour.mean() == pytest.approx(0.4, abs=0.1)


def test_contrastive_loss_matches_its_definition():
    visible, infrared = np.random.default_rng(0).standard_normal((2, 6, 5)).astype(np.float32)
    labels = np.repeat(np.arange(3), 2)
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (visible, infrared))
    scores = np.exp(first @ second.T / 0.1)
    positives = labels[:, None] == labels
    expected = -np.mean([np.log(scores / scores.sum(axis, keepdims=True))[positives] for axis in (0, 1)])
    assert ops.cross_modal_contrast(visible, infrared, labels, 0.1) == pytest.approx(expected, rel=1e-5)


def test_differences_between_combined_datasets_do_not_count_as_correlation():
    rng = np.random.default_rng(0)
    profiles = rng.integers(0, 80, (120, 16)) + rng.integers(0, 170, (2, 16))[np.arange(120) % 2]
    images = np.broadcast_to(profiles[:, :, None, None], (120, 16, 8, 3)).astype(np.uint8)
    table = ImageTable.from_rows(Row("", f"{1 + n % 2}/{n % 60}", "", n >= 60, "train") for n in range(120))
    assert measure_intensity_correlation(table, images) > 0.3
    assert abs(measure_intensity_correlation(table, images, is_combined=True)) < 0.1


def test_projection_removes_nuisance_and_modality_offset_for_unseen_identities():
    rng = np.random.default_rng(0)
    nuisance, offset = rng.standard_normal((3, 4 * 16)), 3 * rng.standard_normal((2, 1, 4 * 16))

    def draw_embeddings(count):
        return rng.standard_normal((count, 4 * 16)) + rng.standard_normal((2, count, 3)) @ nuisance + offset

    def compute_rank1(embeddings):
        queries, gallery = embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True)
        return np.mean((queries @ gallery.T).argmax(1) == np.arange(len(queries)))

    # This nuisance has rank 3 and no noise, so it needs less shrinkage than the default, which suits real images.
    projection = fit_projection(draw_embeddings(200), np.arange(200), 4, 35, shrinkage=0.3)
    unseen = draw_embeddings(100)
    assert projection["kernel"].shape == (64, 32)
    assert compute_rank1(unseen) < 0.3
    assert compute_rank1((unseen - projection["mean"][:, None]) @ projection["kernel"]) > 0.9


def test_accuracy_benchmark_scores_each_trial_and_resumes(people, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(accuracy, "load_config", lambda *_: create_tiny_config(recipe="strong", max_steps=2))
    accuracy.main([str(people), f"--workdir={tmp_path}"])
    table = capsys.readouterr().out
    runs = json.loads((tmp_path / "accuracy.json").read_text())["strong"]["my cameras"]
    assert "my cameras, 2 trials" in table
    assert f"{100 * np.mean([run['mAP'] for run in runs]):.1f} ±" in table
    monkeypatch.setattr("hos_jax.training.run.fit", None)
    accuracy.main([str(people), f"--workdir={tmp_path}"])
    assert capsys.readouterr().out == table
