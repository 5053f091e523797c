"""The release recipe against the authors' code, through the real `convert` command."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import torch
from flax.traverse_util import flatten_dict

import hos_jax
from hos_jax import convert, evaluate
from hos_jax.config import replace_fields
from hos_jax.data.augment import normalize_pixels
from hos_jax.inference.pytorch import get_checkpoint_keys
from hos_jax.model.layers import ExecutionConfig
from hos_jax.model.network import HOSNet
from hos_jax.ops import Group
from hos_jax.ops.device import select_compute_policy
from hos_jax.training.objective import compute_loss_terms
from tests.hos.reference import seeded
from tests.hos.seeded_baseline import create_seeded_batch, create_seeded_network
from tests.hos.support import compute_relative_error

EXPECTED = np.load(seeded.FOLDER / "network.npz")
# Undoes conftest's quick compilation.
OPTIMIZED_COMPILATION = {"xla_backend_optimization_level": 3}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("converted")
    net = {key: torch.from_numpy(value) for key, value in seeded.weights().items()}
    torch.save(
        {"net": net, "cmc": np.ones(20, np.float32), "mAP": np.float64(0.5), "epoch": 119}, workdir / "trial_3.t"
    )
    convert.main([str(workdir / "trial_3.t"), f"--out={workdir}/run"])
    (workdir / "trial_3.t").unlink()
    return workdir / "run"


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 1e-2)])
def test_embeddings(converted, precision, tolerance):
    model = hos_jax.load(converted, precision)
    for modality in ("visible", "infrared"):
        embeddings = model.embed(seeded.images(f"test/{modality}", 2), modality, flip=False)
        assert compute_relative_error(embeddings, EXPECTED[f"test/{modality}/embedding"]) < tolerance


@pytest.fixture
def active_stripes(monkeypatch):
    """Which stripe features pass their ReLU in float64, where the PyTorch baseline equals the authors' code."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    views = (
        create_seeded_batch("train/visible", "train/channel", count=8),
        create_seeded_batch("train/infrared", count=8),
    )
    with torch.no_grad():
        features = create_seeded_network().double()(*(view.double() for view in views))[1].numpy()
    assert compute_relative_error(features[:, ::16], EXPECTED["train/features"]) < 1e-6
    return features[:, 2048:] > 0


def test_losses_and_gradients(converted, active_stripes):
    stored = hos_jax.load(converted).stored
    network = HOSNet(ExecutionConfig(True, select_compute_policy("float32")), stored.config.model, stored.num_classes)

    def loss(params, statistics, views):
        flipped = []

        def match_reference_sign(call, arguments, keywords, context):
            # A feature that rounding carries across its ReLU moves p1's gradient by up to 4%, in PyTorch too.
            value = call(*arguments, **keywords)
            if (context.module.name, context.method_name) != ("stripe_norm", "__call__"):
                return value
            flipped.append(jax.lax.stop_gradient(value) * ((value > 0) != active_stripes))
            return value - 2 * flipped[0]

        with nn.intercept_methods(match_reference_sign):
            outputs, _ = network.apply({"params": params, "statistics": statistics}, views, mutable="statistics")
        terms = compute_loss_terms(
            outputs, EXPECTED["train/labels"], replace_fields(stored.config, {"loss.mric_vim": False})
        )
        return sum(terms.values()), (terms, flipped[0])

    views = {
        Group(f"short_{view}"): normalize_pixels(seeded.images(f"train/{view}", 8))
        for view in ("visible", "channel", "infrared")
    }
    gradients, (terms, flipped) = jax.jit(jax.grad(loss, has_aux=True), compiler_options=OPTIMIZED_COMPILATION)(
        stored.variables["params"], stored.variables["statistics"], views
    )
    assert np.count_nonzero(flipped) <= 10 and np.abs(flipped).max() < 1e-2  # of 110,592, with deviation 1
    assert terms == pytest.approx({key[11:]: float(EXPECTED[key]) for key in EXPECTED if "/loss/" in key}, rel=1e-4)
    norms = {
        get_checkpoint_keys(path)[0]: np.linalg.norm(np.float64(value[..., 0] if "theta_phi_g" in path else value))
        for path, value in flatten_dict(jax.device_get(gradients)).items()
    }
    expected = {key[16:]: float(EXPECTED[key]) for key in EXPECTED if "/grad_norm/" in key}
    assert {key: norms[key] for key in expected} == pytest.approx(expected, rel=1e-2)


def test_converted_model_refuses_another_trial(converted, people):
    with pytest.raises(hos_jax.InputError, match="trained on trial 3"):
        evaluate.main([f"--model={converted}", f"--data={people}", "--trial=2"])


def test_convert_keeps_an_existing_model(converted):
    with pytest.raises(hos_jax.InputError, match="already holds"):
        convert.main(["other.t", f"--out={converted}"])


class Payload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_convert_refuses_what_is_not_a_checkpoint(tmp_path):
    torch.save({"net": {}, "extra": Payload(tmp_path / "ran")}, tmp_path / "code.t")
    torch.save({"net": {"classifier.weight": torch.ones(3, 2048)}}, tmp_path / "partial.t")
    (tmp_path / "text.t").write_text("hello")
    for name, cause in [
        ("code", "more than"),
        ("partial", "has no entry"),
        ("text", "damaged"),
        ("absent", "not exist"),
    ]:
        with pytest.raises(hos_jax.InputError, match=cause):
            convert.main([str(tmp_path / f"{name}.t"), f"--out={tmp_path}/run"])
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "run").exists()
