"""The pretrained default model."""

import json

import numpy as np
import pytest

import hos_jax
from hos_jax import InputError, embed
from hos_jax.inference import pretrained
from hos_jax.inference.model import Model
from hos_jax.inference.storage import COLUMN_WEIGHTS, PROJECTION
from hos_jax.search import __main__ as search


@pytest.fixture(scope="module")
def default_model(default_model_directory):
    return hos_jax.load()


def test_embedding_depends_on_neither_batch_nor_modality(default_model, unseen_dataset):
    images = sorted(unseen_dataset.glob("visible/*/0.jpg"))[:4]
    embeddings = default_model.embed(images, "visible")
    assert embeddings.shape == (4, 1152)
    assert (embeddings @ embeddings.T)[0, 1:].max() < 0.9
    np.testing.assert_allclose(default_model.embed([images[0]] * 4, "infrared")[0], embeddings[0], atol=1e-6)


def test_column_weights_are_applied_and_raise_model_format(default_model, unseen_dataset):
    variables, images = default_model.stored.variables, sorted(unseen_dataset.glob("visible/*/0.jpg"))[:4]
    uniform = variables | {PROJECTION: variables[PROJECTION] | {COLUMN_WEIGHTS: np.ones(5, np.float32)}}
    other = Model(default_model.stored._replace(variables=uniform))
    assert np.abs(other.embed(images, "visible") - default_model.embed(images, "visible")).max() > 1e-3
    assert rb"{\"format\": 3," in (default_model.directory / "model.safetensors").read_bytes()[:100_000]


def test_fingerprint_is_pinned(default_model):
    """Indexes are bound to it. A change to the constants or the assembly needs a new `pretrained.VERSION`."""
    assert default_model.fingerprint == "e490b62a3cc4240e"


def test_commands_use_cached_default_without_hub(default_model, unseen_dataset, tmp_path, capsys):
    directory = unseen_dataset / "infrared/1000"
    search.main([f"--query={directory}", f"--gallery={directory}", "--format=json"])
    assert all(record["matches"][0]["name"] == record["query"] for record in json.loads(capsys.readouterr().out))
    embed.main(["--modality=infrared", f"--out={tmp_path}/e.npz", str(directory)])
    with np.load(tmp_path / "e.npz") as arrays:
        np.testing.assert_allclose(arrays["embeddings"], default_model.embed(list(arrays["paths"]), "ir"), atol=1e-6)


def test_damaged_download_is_reported_and_not_cached(tmp_path, monkeypatch):
    (tmp_path / "download").write_bytes(b"<html>")
    monkeypatch.setenv("HOS_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(pretrained, "download_file", lambda *_: tmp_path / "download")
    with pytest.raises(InputError, match="download is damaged"):
        hos_jax.load()
    assert not list(tmp_path.glob("**/*.safetensors"))
