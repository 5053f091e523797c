"""The bundled backbones, loaded as pretrained weights are, against PyTorch implementations."""

import jax
import numpy as np
import pytest
import safetensors.torch
import torch

from benchmarks.pytorch_resnet import ResNet
from hos_jax import InputError
from hos_jax.config import Config, ModelConfig
from hos_jax.model.layers import ExecutionConfig
from hos_jax.model.network import HOSNet, _initialize, get_variable_shapes, initialize_variables
from hos_jax.ops.device import select_compute_policy
from hos_jax.training.initial_weights import load_pretrained_backbone, read_trained_model
from tests.hos.support import compute_relative_error


def create_backbone_config(backbone, **fields):
    return ModelConfig(backbone=backbone, sle=False, hypergraph=False, fusion="none", **fields)


def extract_features(config, weights, images, infrared=False):
    """Returns the last stage's features for PyTorch `images`, (B, 3, H, W)."""
    variables = load_pretrained_backbone(initialize_variables(config, 3, 0), Config(weights=str(weights), model=config))
    network = HOSNet(ExecutionConfig(policy=select_compute_policy("float32")), config, 3)
    extract = jax.jit(lambda *inputs: network.apply(*inputs, method="extract_features"))
    return extract(variables, images.permute(0, 2, 3, 1).numpy(), infrared)


@pytest.mark.parametrize(("backbone", "infrared"), [("resnet18", True), ("resnet50", False)])
def test_resnet_matches_pytorch(backbone, infrared, tmp_path):
    torch.manual_seed(0)
    resnet = ResNet(backbone, channels=16).eval()
    for norm in (module for module in resnet.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        for values, mean in [(norm.weight, 1), (norm.running_var, 1), (norm.bias, 0), (norm.running_mean, 0)]:
            torch.nn.init.normal_(values, mean, 0.1)
    safetensors.torch.save_file(resnet.state_dict(), tmp_path / "resnet.safetensors")
    images, config = torch.randn(2, 3, 64, 32), create_backbone_config(backbone, channels=16, height=64, width=32)
    maps = extract_features(config, tmp_path / "resnet.safetensors", images, infrared)
    assert compute_relative_error(maps, resnet(images).detach().permute(0, 2, 3, 1).numpy()) < 1e-5


def test_dinov2_small_from_the_hub_matches_transformers(monkeypatch):
    import transformers

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    reference = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    images = torch.randn(2, 3, 126, 70, generator=torch.Generator().manual_seed(0))
    features = extract_features(
        create_backbone_config("vit_small", height=126, width=70), "facebook/dinov2-small", images
    )
    assert compute_relative_error(features.tokens, reference(images).last_hidden_state.detach().numpy()) < 1e-4


def test_truncated_vit_base_matches_transformers(tmp_path):
    import transformers

    torch.manual_seed(0)
    reference_config = transformers.Dinov2Config(
        hidden_size=48, num_hidden_layers=3, num_attention_heads=12, image_size=42
    )
    reference = transformers.Dinov2Model(reference_config).eval()
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    reference.save_pretrained(tmp_path)
    images, config = (
        torch.randn(2, 3, 70, 28),
        create_backbone_config("vit_base", channels=4, depth=2, height=70, width=28),
    )
    expected = reference.layernorm(reference(images, output_hidden_states=True).hidden_states[2])
    features = extract_features(config, tmp_path / "model.safetensors", images)
    assert compute_relative_error(features.tokens, expected.detach().numpy()) < 1e-4


def test_invalid_weights_file_is_reported_with_its_cause(tmp_path):
    model = create_backbone_config("resnet18", channels=4, height=64, width=32)
    variables = get_variable_shapes(model, 3)
    safetensors.torch.save_file(ResNet("resnet18", channels=8).state_dict(), tmp_path / "wide.safetensors")
    safetensors.torch.save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    (tmp_path / "text.safetensors").write_text("hello")
    causes = {"wide": "has shape", "other": "has no entry", "text": "not a .safetensors", "absent": "does not exist"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            load_pretrained_backbone(variables, Config(weights=str(tmp_path / f"{name}.safetensors"), model=model))


def test_mistyped_weights_path_is_not_a_hub_id():
    with pytest.raises(InputError, match=r"models/night does not exist\. A hub id has the form hf://"):
        read_trained_model("models/night")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"height": 128}, "multiples of 14"), ({"hypergraph": True, "insert_after": 5}, "has stages 1 to 4")],
)
def test_invalid_vit_size_is_refused(fields, cause):
    config = create_backbone_config("vit_small", channels=4, depth=3, height=56, width=28)
    vars(config).update(fields)
    with pytest.raises(InputError, match=cause):
        get_variable_shapes(config, 3)


def test_initial_values_need_no_host_callback():
    config = create_backbone_config("resnet10", channels=4, height=32, width=16)
    assert "callback" not in _initialize.lower(config, 3, jax.random.key(0)).as_text()
    first, second = (initialize_variables(config, 3, seed)["params"]["stage2"]["block0"] for seed in (0, 1))
    assert np.abs(first["conv1"]["kernel"]).max() == pytest.approx(1 / 6, rel=0.1)  # PyTorch's 1 / sqrt(fan_in)
    assert (first["conv1"]["kernel"] != second["conv1"]["kernel"]).all()
    assert (first["conv1"]["kernel"] != first["conv2"]["kernel"]).all()
