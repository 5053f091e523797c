"""model.onnx and int8 embedding."""

import collections
import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import hos_jax
from hos_jax import InputError, embed, export
from hos_jax.data.provenance import Provenance
from hos_jax.inference.export import export_onnx
from hos_jax.inference.onnx.embedding import create_embedding_graph
from hos_jax.inference.onnx.quantization import quantize_graph
from hos_jax.inference.onnx.runtime import CompiledGraph
from hos_jax.inference.storage import StoredModel
from hos_jax.model.network import get_variable_shapes
from ish_jax.io.images import decode
from tests.hos.support import create_tiny_config

STORED = Path(__file__).parent / "stored"
IMAGES = np.random.RandomState(0).randint(0, 256, (6, 64, 32, 3)).astype(np.uint8)  # those of the stored embeddings
RUN_WITHOUT_JAX = """
import pickle, sys
import numpy as np, onnxruntime

cases = pickle.load(sys.stdin.buffer)
sessions = {content: onnxruntime.InferenceSession(content) for content, _, _ in cases}
results = [
    sessions[content].run(["embeddings"], {"images": images, "infrared": np.array(infrared)})[0]
    for content, images, infrared in cases
]
assert "jax" not in sys.modules
pickle.dump(results, sys.stdout.buffer)
"""


def create_random_model(recipe, **fields):
    """Returns a tiny model in which no gate is 0 and no BatchNorm is the identity."""
    config, rng = create_tiny_config(recipe=recipe, model__stretch_contrast=True, **fields), np.random.default_rng(0)

    def draw_variable(path, spec):
        if spec.ndim > 1:
            return rng.normal(0, np.prod(spec.shape[:-1]) ** -0.5, spec.shape).astype(np.float32)
        centre = 0 if path[-1].key.endswith(("bias", "mean", "beta")) else 1
        return np.asarray(centre + rng.uniform(-0.2, 0.2, spec.shape), np.float32)

    variables = jax.tree.map_with_path(draw_variable, get_variable_shapes(config.model, 6))
    return hos_jax.Model(StoredModel(config, 6, variables, Provenance(), {}))


def create_images(model):
    blocks = np.random.default_rng(0).integers(0, 256, (3, model.height // 8, model.width // 8, 3), np.uint8)
    return blocks.repeat(8, 1).repeat(8, 2)


def count_operators(content):
    return collections.Counter(node.op_type for node in onnx.load_from_string(content).graph.node)


def hide_package(monkeypatch, hidden_name):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == hidden_name else find_spec(name))


@pytest.fixture(scope="module")
def models():
    return {recipe: create_random_model(recipe) for recipe in ("paper", "release", "strong")}


@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="ONNX Runtime has no Python 3.15 build")
def test_onnx_runtime_without_jax_gives_library_embeddings(models):
    cases, expected = [], []
    for recipe, model in models.items():
        flip, images = recipe != "release", create_images(model)
        content = export_onnx(model, flip)["model.onnx"]
        onnx.checker.check_model(content, full_check=True)
        for batch_size, modality in ((1, "visible"), (3, "infrared")):
            cases.append((content, images[:batch_size], modality == "infrared"))
            expected.append(model.embed(images, modality, flip)[:batch_size])
    for directory in (STORED / "format1", STORED / "format2"):
        cases.append((export_onnx(hos_jax.load(directory))["model.onnx"], IMAGES, True))
        expected.append(np.load(directory / "embeddings.npy"))
    output = subprocess.check_output(
        [sys.executable, "-c", RUN_WITHOUT_JAX],
        input=pickle.dumps(cases),
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
    )
    for actual, expected_embeddings in zip(pickle.loads(output), expected, strict=True):
        np.testing.assert_allclose(actual, expected_embeddings, atol=1e-4, strict=True)


def test_transformer_blocks_are_fused(models):
    counts, depth = count_operators(export_onnx(models["strong"])["model.onnx"]), 3
    assert (counts["LayerNormalization"], counts["Softmax"], counts["Gelu"]) == (2 * depth + 1, depth, depth)


def test_residual_blocks_are_convolutions_with_folded_batch_norm(models):
    nodes = onnx.load_from_string(export_onnx(models["release"])["model.onnx"]).graph.node
    operators = [node.op_type for node in nodes]
    first_blocks = operators[operators.index("If") + 1 :][:17]  # stages 2 to 4, of which two have a strided shortcut
    assert collections.Counter(first_blocks) == {"Conv": 8, "Relu": 6, "Add": 3}


def test_scan_over_stacked_weights_is_unrolled():
    kernels = np.random.default_rng(0).normal(size=(3, 12, 12)).astype(np.float32)

    def embed_images(images, _infrared):
        def apply_layer(x, kernel):
            return nn.gelu(x @ kernel, approximate=False), x.max(1)

        x, maxima = jax.lax.scan(apply_layer, images.reshape(len(images), -1) / 255, kernels)
        return jnp.concatenate([x, maxima.T], 1)

    images = IMAGES[:1, :2, :2]
    [(actual,)] = CompiledGraph(create_embedding_graph(embed_images, 2, 2)).iterate_outputs(images, False)
    np.testing.assert_allclose(actual, jax.jit(embed_images)(images, False), atol=1e-4)


@pytest.mark.parametrize("recipe", ["paper", "release", "strong"])
def test_int8_is_close_to_float32_and_independent_of_batch(models, recipe):
    model, flip = models[recipe], recipe != "release"
    int8_model, images = hos_jax.Model(model.stored, "int8"), create_images(model)
    actual, expected = int8_model.embed(images, "infrared", flip), model.embed(images, "infrared", flip)
    errors = np.linalg.norm(actual - expected, axis=1)
    assert errors.min() > 1e-4
    assert errors.max() < 0.25 * np.linalg.norm(expected - np.roll(expected, 1, 0), axis=1).min()
    np.testing.assert_array_equal(int8_model.embed(images[2], "infrared", flip), actual[2:])
    np.testing.assert_array_equal(int8_model.embed(np.tile(images, (50, 1, 1, 1)), "infrared", flip)[-3:], actual)


def test_int8_export_and_embed_command_agree(run, unseen_dataset, tmp_path):
    import openvino

    export.main([f"--model={run}", f"--out={tmp_path}/out", "--precision=int8"])
    paths = sorted((unseen_dataset / "visible/1000").iterdir())
    options = [f"--model={tmp_path}/out", "--modality=visible", "--precision=int8", f"--out={tmp_path}/e.npz"]
    embed.main([*options, *map(str, paths)])
    compiled = openvino.compile_model(tmp_path / "out/model.int8.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    images = np.stack([decode(path, 64, 32) for path in paths])
    actual = compiled({"images": images, "infrared": np.array(False)})["embeddings"]
    # Another batch size selects other float32 kernels, whose last bits can change a rounding to int8.
    assert (actual * np.load(tmp_path / "e.npz")["embeddings"]).sum(1).min() > 0.999
    assert (tmp_path / "out/model.onnx").exists()
    assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_int8_sums_do_not_saturate_at_maximum_activations(kernel_size):
    kernel = np.random.default_rng(0).uniform(0.5, 1, (kernel_size, kernel_size, 24, 16)).astype(np.float32)

    def convolve(images, _infrared):
        maps = jnp.concatenate([jnp.minimum(images.astype(jnp.float32), 1)] * 8, -1)
        return jax.lax.conv_general_dilated(maps, kernel, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))

    graph = create_embedding_graph(convolve, 8, 8)
    quantize_graph(graph)
    [(actual,)] = CompiledGraph(graph).iterate_outputs(np.full((1, 8, 8, 3), 255, np.uint8), False)
    np.testing.assert_allclose(actual[0, 0, 0], kernel.sum((0, 1, 2)), rtol=1e-3)


def test_export_without_extra_warns_and_writes_other_files(model, tmp_path, monkeypatch, caplog):
    hide_package(monkeypatch, "onnx")
    hos_jax.export_model(model, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"model.safetensors", "model.stablehlo", "config.json"}
    assert 'pip install ".[onnx]"' in caplog.text


def test_int8_without_extra_names_it(models, monkeypatch):
    hide_package(monkeypatch, "openvino")
    with pytest.raises(InputError, match=r"needs openvino.*\[int8\]"):
        hos_jax.Model(models["strong"].stored, "int8")


def test_untranslatable_primitive_is_named(caplog):
    class Stage(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.sort(nn.Conv(8, (3, 3), 2)(x))

    backbone = hos_jax.Backbone("sorted", lambda *_: Stage(), lambda *_: [Stage()])
    model = create_random_model("strong", model__backbone=backbone, model__insert_after=2)
    assert export_onnx(model) == {}
    assert "the JAX primitive sort" in caplog.text
    with pytest.raises(InputError, match="the JAX primitive sort"):
        export_onnx(hos_jax.Model(model.stored, "int8"))
