"""The embed command, `Model.embed`, config loading, and error messages of the commands."""

import os
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import hos_jax
from hos_jax import InputError, embed
from hos_jax.cli import allocator
from hos_jax.config import with_variants
from hos_jax.config.loading import BUNDLED
from hos_jax.inference import model as inference
from tests.hos.support import run_command


def test_paths_images_arrays_and_embed_command_give_equal_embeddings(model, run, people, tmp_path):
    paths = sorted((people / "Thermal").glob("000[01]/*"))
    expected = model.embed(paths, "infrared")
    np.testing.assert_allclose(np.linalg.norm(expected, axis=1), np.ones(6), atol=1e-6)
    arrays = np.stack([Image.open(path) for path in paths])
    for images in (arrays, arrays[..., None].repeat(3, -1), map(Image.fromarray, arrays), np.array(paths).astype(str)):
        np.testing.assert_allclose(model.embed(images, "Thermal"), expected, atol=1e-6)
    np.testing.assert_allclose(model.embed(arrays[:, :, ::-1], "ir"), expected, atol=1e-3)
    assert np.abs(model.embed(paths, "visible") - expected).max() > 1e-3
    assert model.embed([], "ir").shape == (0, model.dimension)

    embed.main(
        [f"--model={run}", "--modality=infrared", f"--out={tmp_path}/e.npz", str(paths[0].parent), *map(str, paths[3:])]
    )
    with np.load(tmp_path / "e.npz") as stored:
        assert stored["paths"].tolist() == list(map(str, paths))
        np.testing.assert_allclose(stored["embeddings"], expected, atol=1e-6)


def test_embedding_is_independent_of_batch_and_partial_batch_does_not_recompile(model):
    images = np.random.default_rng(0).integers(0, 256, (400, 64, 32, 3), np.uint8)
    embeddings, compiled = model.embed(images, "visible"), inference._embed_sharded._cache_size()
    np.testing.assert_allclose(model.embed(images[:333], "visible"), embeddings[:333], atol=1e-5)
    assert inference._embed_sharded._cache_size() == compiled
    np.testing.assert_allclose(model.embed(images[-10:], "visible"), embeddings[-10:], atol=1e-5)


def test_embed_reports_corrupt_image_and_embeds_remaining_images(model, run, people, tmp_path):
    directory = shutil.copytree(people / "Visible/0000", tmp_path / "images")
    (directory / "1.jpg").write_text("hello")
    with pytest.raises(InputError, match=r"1\.jpg: not an image"):
        embed.main([f"--model={run}", "--modality=rgb", f"--out={tmp_path}/e.npz", str(directory)])
    assert len(np.load(tmp_path / "e.npz")["embeddings"]) == 2
    with pytest.raises(InputError, match=r"image 0: .*got float64 with shape"):
        model.embed(np.zeros((2, 64, 32, 3)), "visible")
    with pytest.raises(InputError, match="Unknown modality"):
        model.embed([], "depth")


def test_missing_or_truncated_model_is_refused(run, tmp_path):
    process = run_command("evaluate", f"--model={tmp_path}/mistyped")
    assert (process.returncode, process.stdout) == (1, "")
    assert process.stderr.startswith("error: There is no model at")
    (tmp_path / "model.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-10])
    with pytest.raises(InputError, match="damaged"):
        hos_jax.load(tmp_path)


def test_train_without_regdb_names_source_and_expected_path(tmp_path):
    process = run_command(
        "train", "--config=configs/regdb.py", f"--config.data.root={tmp_path}/RegDB", f"--workdir={tmp_path}/run"
    )
    assert process.returncode == 1
    for advice in ("Dongguk", f"Put it at {tmp_path}/RegDB", "--config=demo"):
        assert advice in process.stderr
    assert "Traceback" not in process.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_config_accepts_variants_and_overrides(name):
    config = hos_jax.load_config(
        f"{name}:small,release", ["--config.data.trial=3", "--config.model.sle=false", "--config.seed", "2"]
    )
    assert (config.name, config.model.recipe, config.model.backbone) == (f"{name}-release-small", "release", "resnet18")
    assert config.optimizer.schedule == "stages"
    assert (config.data.trial, config.model.sle, config.seed) == (3, False, 2)
    default_recipe = "strong" if name == "custom" else "paper"
    assert hos_jax.load_config(name) == hos_jax.load_config(f"{name}:{default_recipe}")


@pytest.mark.parametrize(
    ("name", "override", "cause"),
    [
        ("regbd", "--config.seed=1", "no config regbd"),
        ("regdb:tiny", "--config.seed=1", "Unknown variant tiny"),
        ("regdb", "--config.data.rot=x", "Did you mean --config.data.root"),
        ("regdb", "--config.seed=one", "one"),
        ("regdb", "--config.data.people=1", "data.people is 1; it must be at least 2"),
        ("regdb", "--config.model.recipe=new", "Choose from paper, release, strong"),
        ("demo", "max_steps=3", "Write the override 'max_steps=3' as --config.max_steps=3"),
        ("regdb", "cameras", "Unexpected argument"),
    ],
)
def test_invalid_config_is_refused(name, override, cause):
    with pytest.raises(InputError, match=cause):
        hos_jax.fit(hos_jax.load_config(name, [override]))


def test_pod_variant_scales_batch_size_and_learning_rate():
    config = with_variants(hos_jax.Config(), "pod")
    assert (config.data.people * config.data.images_per_person, config.optimizer.learning_rate) == (128, 0.4)


@pytest.mark.parametrize(("module", "restarts"), [("hos_jax.train", 1), ("ipykernel_launcher", 0)])
def test_command_restarts_once_for_huge_pages_and_notebook_does_not(module, restarts, monkeypatch):
    calls = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "execve", lambda _, argv, environment: (calls.append(argv), os.environ.update(environment)))
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", module, "--config=demo"])
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(allocator.importlib.util, "find_spec", lambda name: None)
    allocator.restart_with_huge_pages()
    allocator.restart_with_huge_pages()
    assert calls == [[sys.executable, "-m", module, "--config=demo"]] * restarts
