"""Exported models."""

import json
import shutil

import jax
import numpy as np
import pytest

import hos_jax
from hos_jax import InputError, embed, evaluate, export
from hos_jax.inference.export import export_stablehlo
from hos_jax.model.network import initialize_variables
from ish_jax.io.images import decode
from tests.hos.support import create_tiny_config, perturb_weights


@pytest.fixture(scope="module")
def export_directory(run, unseen_dataset, tmp_path_factory):
    """The export of a calibrated copy of `run`, which is in the sibling directory "run"."""
    directory = tmp_path_factory.mktemp("export")
    hos_jax.calibrate_threshold(hos_jax.load(shutil.copytree(run, directory / "run")), unseen_dataset, 0.05)
    export.main([f"--model={directory}/run", f"--out={directory}/out"])
    return directory / "out"


@pytest.mark.parametrize("modality", ["visible", "infrared"])
def test_library_command_and_stablehlo_give_equal_embeddings(run, export_directory, unseen_dataset, tmp_path, modality):
    model, paths = hos_jax.load(run), sorted((unseen_dataset / modality / "1000").iterdir())
    expected = model.embed(paths, modality)
    np.testing.assert_allclose(hos_jax.load(export_directory).embed(paths, modality), expected, atol=1e-6)
    options = [f"--model={export_directory}", f"--modality={modality}", "--precision=float32"]
    embed.main([*options, f"--out={tmp_path}/e.npz", str(paths[0].parent)])
    np.testing.assert_allclose(np.load(tmp_path / "e.npz")["embeddings"], expected, atol=1e-6)
    program = jax.export.deserialize(bytearray((export_directory / "model.stablehlo").read_bytes()))
    images = np.stack([decode(path, model.height, model.width) for path in paths])
    for batch_size in (1, 3):
        actual = program.call(images[:batch_size], modality == "infrared")
        np.testing.assert_allclose(actual, expected[:batch_size], atol=1e-4)


def test_release_recipe_exports(model):
    config = create_tiny_config(recipe="release", model__stretch_contrast=True)
    stored = model.stored._replace(config=config, variables=initialize_variables(config.model, 6, 0))
    release_model = hos_jax.Model(stored)
    images = np.random.default_rng(0).integers(0, 256, (2, 64, 32, 3), np.uint8)
    actual = export_stablehlo(release_model, flip=False).call(images, True)
    np.testing.assert_allclose(actual, release_model.embed(images, "ir", flip=False), atol=1e-4)


def test_export_has_no_identities_paths_or_training_modules(export_directory, run):
    content = b"".join(file.read_bytes() for file in export_directory.iterdir())
    for text in ("my cameras", '\\"0003\\"', "long_range", "classifier", hos_jax.__path__[0], str(run.parent)):
        assert text.encode() not in content


def test_export_opens_index_of_its_run_and_has_its_thresholds(model, export_directory, unseen_dataset, tmp_path):
    with hos_jax.Gallery(model, tmp_path / "index") as gallery:
        gallery.add(unseen_dataset / "infrared")
    with hos_jax.Gallery(hos_jax.load(export_directory), tmp_path / "index") as gallery:
        results = gallery.search(unseen_dataset / "visible", top=60, threshold=None)
    assert [len(result.matches) for result in results] == [60] * 60
    expected = (export_directory.parent / "run/calibration.json").read_bytes()
    assert (export_directory / "calibration.json").read_bytes() == expected


def test_export_is_not_scored_on_training_identities(export_directory, people):
    with pytest.raises(InputError, match="training"):
        evaluate.main([f"--model={export_directory}", f"--data={people}", "--trial=2"])


def test_export_does_not_overwrite_run_or_other_export(model, run, export_directory):
    for source, output_directory in ((model, run), (perturb_weights(model), export_directory)):
        with pytest.raises(InputError, match="Pass another --out"):
            hos_jax.export_model(source, output_directory)


def test_export_omits_thresholds_of_other_weights(export_directory, tmp_path, caplog):
    retrained_model = perturb_weights(hos_jax.load(export_directory.parent / "run"))
    hos_jax.export_model(retrained_model, tmp_path)
    assert not (tmp_path / "calibration.json").exists()
    assert "made for other weights" in caplog.text

    shutil.copy(export_directory / "calibration.json", tmp_path)
    hos_jax.export_model(retrained_model, tmp_path)
    assert not (tmp_path / "calibration.json").exists()
    assert json.loads((tmp_path / "config.json").read_text())["fingerprint"] == retrained_model.fingerprint
