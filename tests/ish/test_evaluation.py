import importlib.machinery
import json
import re
import sys
import types
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from ish_jax import SetHasher, image_features, score, train
from ish_jax.config import DataConfig, load_config
from ish_jax.evaluation.methods import BASELINES, BenchmarkRunner
from ish_jax.evaluation.protocols import LabelledSets, Split, load_labelled_images, sample_split, split_given_sets
from tests.ish.support import create_blobs


@pytest.mark.parametrize("held_out", [0, 2])
def test_sampled_sets_come_from_disjoint_pools(held_out):
    labels = np.arange(600) % 5
    data = DataConfig(train_sets=30, query_sets=20, database_sets=40, min_size=3, max_size=8, held_out_classes=held_out)
    parts = sample_split(np.arange(600)[:, None], labels, data, seed=1)[:3]
    assert [len(part.sets) for part in parts] == [30, 20, 40]
    for a, b in combinations(parts, 2):
        assert not np.intersect1d(np.concatenate(a.sets), np.concatenate(b.sets)).size
    for images, label in (item for part in parts for item in zip(*part, strict=True)):
        assert 3 <= len(np.unique(images)) == len(images) <= 8
        assert np.all(labels[images] == label)
    assert len(np.intersect1d(parts[0].labels, parts[1].labels)) == (0 if held_out else 5)


def test_split_given_sets_uses_each_set_once():
    all_sets = LabelledSets([np.array([[n]]) for n in range(50)], np.arange(50) % 5)
    parts = split_given_sets(all_sets, DataConfig(train_sets=20, query_sets=10), seed=0)[:3]
    assert sorted(points.item() for part in parts for points in part.sets) == list(range(50))
    assert np.bincount(parts[0].labels).tolist() == 5 * [4]
    with pytest.raises(ValueError, match="50 sets are too few"):
        split_given_sets(all_sets, DataConfig(), seed=0)


@pytest.mark.parametrize("method", BASELINES)
def test_baseline_map_exceeds_chance(method):
    def part(count, seed):
        sets, labels = create_blobs(count, seed, noise=0.2)
        # Classes differ in spread as well as in mean, since two baselines see covariances alone.
        spreads = np.random.default_rng(seed).normal(size=(count, 8, 1)) * np.eye(12)[labels, None]
        return LabelledSets(
            [points + spread[: len(points)] for points, spread in zip(sets, spreads, strict=True)], labels
        )

    split = Split(part(32, 0), part(20, 1), part(40, 2))
    codes = BenchmarkRunner(split, 0).compute_baseline_codes(method, 16)
    assert codes[0].shape == (20, 16)
    assert score(*codes, split.query.labels, split.database.labels).mAP > 0.7


def test_demo_by_name_writes_its_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["--config=digits", "--workdir=run", "--config.seeds=1", "--config.bits=(16,)"]
    train.main([*arguments, "--config.compare=('mean-itq','mean-ridge')"])
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["mAP"] > max(results["methods"][name]["16"]["mAP"][0] for name in ("mean-itq", "mean-ridge")) > 0.8
    assert SetHasher.load("run/model.npz").bits == 16
    assert Image.open("run/curves.png").width > 800
    with pytest.raises(SystemExit, match="already holds a run"):
        train.main(arguments)


def test_video_protocol_with_stills(tmp_path, capsys):
    sets, labels = create_blobs(80, 0, sizes=(8, 8), noise=0.5)
    np.savez(tmp_path / "tracks.npz", points=sets, label=labels)
    settings = f"data.source={tmp_path}/tracks.npz", "data.train_sets=32", "data.query_sets=12", "seeds=1", "bits=(16,)"
    flags = [f"--config.{setting}" for setting in (*settings, "compare=('ksh',)")]
    train.main(["--config=configs/video.py:stills", f"--workdir={tmp_path}", *flags])
    assert json.loads((tmp_path / "results.json").read_text())["mAP"] > 0.7
    output = capsys.readouterr().out
    assert re.search(r"HER on BBT, as printed in the paper +\| 0.505", output)
    assert "12 queries scored, 0 without a match left out, 36 database sets of 4 classes" in output


def test_cifar10_config_matches_paper_protocol():
    config = load_config("cifar10")
    assert (config.learner, config.bits, config.data.train_sets) == ("paper", (8, 12, 24, 32, 48), 195)
    assert (config.data.query_sets, config.data.database_sets) == (100, 1577)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=nothing"], "no config nothing"),
        (["--config=cifar10:huge"], "The variants are"),
        (["--config=video"], "--config.data.source"),
        (["--config=digits", "--config.sedes=2"], "sedes"),
        (["--config=digits", "--config.seeds=many"], "seeds=many"),
        (["--config=digits", "--config.learner=best"], "no learner 'best'"),
        (["--config=digits", "--config.data.max_size=99"], "too few for sets of 99"),
    ],
)
def test_invalid_setting_is_named_in_error(arguments, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        train.main([*arguments, f"--workdir={tmp_path}"])


def test_tfds_and_class_directories_give_equal_features(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    images = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    paths = [tmp_path / f"images/{split}/{label}/0.png" for split in ("test", "train") for label in range(2)]
    for image, path in zip(images, paths, strict=True):
        path.parent.mkdir(parents=True)
        Image.fromarray(image).save(path)

    class TinyIshImages(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=2)}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, dl_manager):
            return {"test": self._generate_examples(paths[:2]), "train": self._generate_examples(paths[2:])}

        def _generate_examples(self, files):
            return ((str(file), {"image": str(file), "label": int(file.parent.name)}) for file in files)

    expected = image_features(images)
    for source in "tiny_ish_images", str(tmp_path / "images"):
        features, labels = load_labelled_images(source, "gist")
        actual = np.abs(features[:, None] - expected).max(2) < 1e-6
        assert np.all(actual.sum(0) == 1)
        assert labels[actual.argmax(0)].astype(int).tolist() == [0, 1, 0, 1]


def test_tfds_source_hides_gpus_from_tensorflow_first(monkeypatch):
    calls = []
    tensorflow = types.ModuleType("tensorflow")
    tensorflow.__spec__ = importlib.machinery.ModuleSpec("tensorflow", None)
    tensorflow.config = types.SimpleNamespace(set_visible_devices=lambda *arguments: calls.append(arguments))

    def open_data_source(name, split):
        calls.append(name)
        return [{"image": np.zeros((8, 8), np.uint8), "label": 0}]

    tfds = types.SimpleNamespace(data_source=open_data_source)
    monkeypatch.setitem(sys.modules, "tensorflow", tensorflow)
    monkeypatch.setattr("ish_jax.evaluation.protocols.import_tfds", lambda feature: tfds)
    load_labelled_images("cifar10", "gist")
    assert calls == [([], "GPU"), "cifar10"]


@pytest.mark.parametrize("module", ["tensorflow_datasets", "array_record"])
def test_missing_tfds_dependency_is_named(module, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == module else True)
    with pytest.raises(ValueError, match=f"cifar10.* requires {module.replace('w_d', 'w-d')}"):
        load_labelled_images("cifar10", "gist")
