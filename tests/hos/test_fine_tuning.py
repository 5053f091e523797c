"""Training that starts from a trained model."""

import logging
import shutil

import numpy as np
import pytest

import hos_jax
from hos_jax import InputError, evaluate
from hos_jax.data.synthetic import draw_people
from hos_jax.inference.storage import read_model
from hos_jax.model.network import initialize_variables
from hos_jax.training.initial_weights import load_trained_model, read_trained_model
from hos_jax.training.optimizer import get_rate_factor
from tests.hos.support import compute_relative_error, create_tiny_config, flatten_values


def test_fine_tuning_loads_all_but_the_classifiers_and_resumes_without_the_source(people, run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "hos_jax")
    source = shutil.copytree(run, tmp_path / "source")
    draw_people(tmp_path / "site", people=16, frames=2, first=5000)
    config = create_tiny_config(tmp_path / "site", weights=str(source), data__layout="custom", max_steps=2)
    hos_jax.fit(config, tmp_path / "run")
    assert "visible_stem, stage2" in caplog.text
    assert "initialised anew: heads/classifier, heads/stripe_classifiers." in caplog.text
    tuned, original = (read_model(path).variables["params"]["stage3"] for path in (tmp_path / "run", source))
    assert 0 < compute_relative_error(tuned, original) < 0.05

    shutil.rmtree(source)
    config.max_steps = 3
    assert hos_jax.fit(config, tmp_path / "run")["resumed_from_step"] == 2
    with pytest.raises(InputError, match="training"):  # trial 2 tests on the starting model's training identities
        evaluate.main([f"--model={tmp_path / 'run'}", f"--data={people}", "--trial=2"])


def test_fine_tuning_refuses_test_identities_that_the_starting_model_saw(people, run, tmp_path):
    with pytest.raises(InputError, match="training"):
        hos_jax.fit(create_tiny_config(people, weights=str(run), data__trial=2), tmp_path)
    assert not (tmp_path / "checkpoints").exists()


def test_export_supplies_every_module_that_it_has(model, tmp_path):
    hos_jax.export_model(model, tmp_path)
    config = model.stored.config.model
    initial = initialize_variables(config, 6, 1)
    params = load_trained_model(initial, config, read_trained_model(str(tmp_path / "model.safetensors")))["params"]
    for name, expected in (("hypergraph", model.stored.variables), ("middle", initial)):
        np.testing.assert_array_equal(flatten_values(params[name]), flatten_values(expected["params"][name]))


@pytest.mark.parametrize(
    ("recipe", "cause"), [("strong", "model.backbone is 'resnet10' there"), ("release", "model.recipe")]
)
def test_another_network_is_refused(model, recipe, cause):
    config = create_tiny_config(recipe=recipe).model
    with pytest.raises(InputError, match=cause):
        load_trained_model(initialize_variables(config, 6, 0), config, model.stored)


def test_only_the_classifiers_keep_the_full_rate():
    config = create_tiny_config(optimizer__fine_tune_rate=0.5, optimizer__stage_decay=0.5)
    paths = ("heads/classifier/kernel", "heads/neck/scale", "stage5/block0/conv1/kernel", "stage4/block0/conv1/kernel")
    assert [get_rate_factor(path, 5, config, True) for path in paths] == pytest.approx([1, 0.5, 0.05, 0.025])
