"""Datasets and a trained model that the tests of hos_jax share. Tests must not modify them."""

import pytest

import hos_jax
from hos_jax import draw
from hos_jax.data.synthetic import write_synthetic_dataset
from tests.hos.support import create_tiny_config


@pytest.fixture(scope="session")
def people(tmp_path_factory):
    """The root of a synthetic dataset in RegDB's layout. Trial 2 swaps the training and test identities of trial 1."""
    root = tmp_path_factory.mktemp("data") / "my cameras"
    write_synthetic_dataset(root, {"train": 6, "test": 6}, 3)
    for modality in ("visible", "thermal"):
        for split, other_split in (("train", "test"), ("test", "train")):
            content = (root / f"idx/{other_split}_{modality}_1.txt").read_text()
            (root / f"idx/{split}_{modality}_2.txt").write_text(content)
    return root


@pytest.fixture(scope="session")
def run(people, tmp_path_factory):
    """The workdir of a finished run of the tiny config."""
    workdir = tmp_path_factory.mktemp("run")
    hos_jax.fit(create_tiny_config(people), workdir)
    return workdir


@pytest.fixture(scope="session")
def model(run):
    """The model of `run`."""
    return hos_jax.load(run)


@pytest.fixture(scope="session")
def unseen_dataset(tmp_path_factory):
    """The root of 20 identities that `run` was not trained on, as <modality>/<identity>/<frame>.jpg."""
    root = tmp_path_factory.mktemp("unseen")
    draw.main([f"--out={root}", "--people=20", "--frames=3"])
    return root
