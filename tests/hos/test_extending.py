"""The files in docs/extending.md, through training, resuming, loading and export."""

import re
import runpy

import jax
import numpy as np
import pytest

import hos_jax
from hos_jax import InputError
from hos_jax.config import iterate_fields, replace_fields
from hos_jax.model.heads import Outputs
from hos_jax.ops import Group
from hos_jax.training.objective import compute_loss_terms
from tests.hos.support import ROOT, create_tiny_config, read_metrics_file, read_weights

EXAMPLES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL))
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 64, 32, 3), np.uint8)


def load_example(name, directory, dataset_root):
    """Returns the example's config at the tiny size and without SLE and CFL, which take longest to compile."""
    path = directory / f"{name}.py"
    path.write_text(EXAMPLES[name])
    demo = {name: value for name, value, _ in iterate_fields(hos_jax.load_config("demo"))}
    changes = {name: value for name, value, _ in iterate_fields(hos_jax.load_config(str(path))) if value != demo[name]}
    tiny = create_tiny_config(dataset_root, optimizer__steps=4, model__sle=False, model__fusion="none")
    return replace_fields(tiny, changes), runpy.run_path(str(path))


@pytest.mark.parametrize(
    ("name", "keyword"), [("plain_backbone", "backbone"), ("warm_start_recipe", "recipe"), ("pair_loss", None)]
)
def test_example_trains_resumes_loads_and_exports(name, keyword, people, tmp_path):
    assert EXAMPLES[name].count("\n") < 40
    config, namespace = load_example(name, tmp_path, people)
    hos_jax.fit(replace_fields(config, {"max_steps": 2}), tmp_path / "run")
    stopped_weights = read_weights(tmp_path / "run")
    config, namespace = load_example(name, tmp_path, people)  # a new process would also have new function objects
    assert hos_jax.fit(config, tmp_path / "run")["resumed_from_step"] == 2
    assert (read_weights(tmp_path / "run") != stopped_weights).mean() > 0.5

    arguments = {keyword: namespace[keyword.upper()]} if keyword else {}
    if keyword:
        with pytest.raises(InputError, match=rf"hos_jax.load\(run, {keyword}="):
            hos_jax.load(tmp_path / "run")
    else:
        assert all(record["pair_distance"] > 0 for record in read_metrics_file(tmp_path / "run"))
        config.loss.terms = [hos_jax.LossTerm("pair_distance", namespace["compute_pair_distance"], 2.0)]
        with pytest.raises(InputError, match=r"loss\.terms was"):
            hos_jax.fit(config, tmp_path / "run")
    model = hos_jax.load(tmp_path / "run", **arguments)
    hos_jax.export_model(model, tmp_path / "export")
    assert hos_jax.load(tmp_path / "export", **arguments).fingerprint == model.fingerprint
    program = jax.export.deserialize(bytearray((tmp_path / "export/model.stablehlo").read_bytes()))
    np.testing.assert_allclose(program.call(IMAGES, True), model.embed(IMAGES, "infrared"), atol=1e-4)


def test_load_refuses_a_backbone_that_is_not_the_models(run):
    with pytest.raises(InputError, match=r"has model\.backbone='resnet10'; got backbone='other'"):
        hos_jax.load(run, backbone=hos_jax.Backbone("other", None, None))


@pytest.mark.parametrize(
    ("name", "function", "cause"),
    [("loss", lambda inputs: 0.0, "already a key"), ("vector", lambda inputs: inputs.labels, "expected a scalar")],
)
def test_invalid_loss_term_is_refused(name, function, cause):
    config = create_tiny_config(loss__terms=[hos_jax.LossTerm(name, function)], loss__mric_weight=0.0)
    features = np.eye(4, dtype=np.float32)
    outputs = Outputs(features, features, features, None)
    with pytest.raises(InputError, match=cause):
        compute_loss_terms(dict.fromkeys((Group.SHORT_VISIBLE, Group.SHORT_INFRARED), outputs), np.arange(4), config)
