"""Recipes, variants, freezing and the stored form of a config."""

import dataclasses
import json

import pytest

import hos_jax
from hos_jax import InputError
from hos_jax.config import (
    Config,
    check_config,
    freeze_config,
    get_equations,
    iterate_fields,
    parse_config,
    replace_fields,
    serialize_config,
)
from hos_jax.model.backbones import BACKBONES
from hos_jax.ops.device import FLOAT32
from hos_jax.recipes import RECIPES, RELEASE, SCHEDULES
from hos_jax.training.step import TrainStep
from tests.hos.support import TINY, create_tiny_config


@pytest.mark.parametrize(
    ("name", "recipe", "backbone"),
    [
        ("custom", "strong", "vit_small"),
        ("custom:small", "strong", "vit_small"),
        ("custom:paper", "paper", "resnet50"),
        ("custom:paper,small", "paper", "resnet18"),
        ("regdb", "paper", "resnet50"),
        ("sysu:strong,pod", "strong", "vit_small"),
        ("llcm:release", "release", "resnet50"),
    ],
)
def test_variants_select_the_recipe(name, recipe, backbone):
    config = hos_jax.load_config(name)
    check_config(config)
    assert (config.model.recipe, config.model.backbone) == (recipe, backbone)


def test_recipe_override_applies_the_whole_recipe_or_is_refused(tmp_path):
    overrides = ["--config.model.recipe=release", "--config.seed=3"]
    assert hos_jax.load_config("regdb:small", overrides) == hos_jax.load_config("regdb:release,small", overrides[1:])
    (tmp_path / "fixed.py").write_text("import hos_jax\ndef get_config(variants=''):\n    return hos_jax.Config()\n")
    with pytest.raises(InputError, match=r"cannot take model\.recipe=release"):
        hos_jax.load_config(str(tmp_path / "fixed.py"), overrides)
    with pytest.raises(InputError, match="different recipes"):
        hos_jax.load_config("regdb:release,strong")


def test_pod_variant_scales_the_demos_batch():
    assert hos_jax.load_config("demo:pod").data.people == 4 * hos_jax.load_config("demo").data.people


def test_schema_lists_the_bundled_values():
    choices = {name: set(field.metadata.get("choices", ())) for name, _, field in iterate_fields(Config())}
    assert choices["model.recipe"] == set(RECIPES)
    assert choices["model.backbone"] == set(BACKBONES)
    assert choices["optimizer.schedule"] == set(SCHEDULES)


def test_frozen_config_and_unknown_field_cannot_be_set():
    config = hos_jax.load_config(TINY)
    with pytest.raises(dataclasses.FrozenInstanceError):
        freeze_config(config).model.height = 1
    with pytest.raises(AttributeError, match="no field 'heigth'"):
        config.model.heigth = 1
    with pytest.raises(InputError, match=r"no field model\.heigth"):
        replace_fields(config, {"model.heigth": 1})


def test_compiled_step_key_ignores_only_host_fields():
    def create_step(**fields):
        return TrainStep(create_tiny_config(**fields), 6, FLOAT32)

    assert len({create_step(), create_step(seed=1, data__trial=2, optimizer__learning_rate=1.0)}) == 1
    assert len({create_step(), create_step(loss__temperature=0.1), create_step(optimizer__frozen_stages=1)}) == 3


def test_user_recipe_with_bundled_equations_is_stored_whole():
    config = hos_jax.with_variants(Config(), "", hos_jax.Recipe("mine", RELEASE.equations, {"seed": 4}))
    parsed = parse_config(json.loads(json.dumps(serialize_config(config))))
    assert (parsed.seed, get_equations(parsed.model.recipe)) == (4, RELEASE.equations)
    assert serialize_config(parsed) == serialize_config(config)


def test_run_config_loads_from_its_json(people, run):
    assert hos_jax.load_config(str(run / "config.json"), ["--config.seed=2"]) == create_tiny_config(people, seed=2)
