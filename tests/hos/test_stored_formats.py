"""What an earlier release stored still opens. Never regenerate these files: add new ones for a new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hos_jax
from hos_jax.config import parse_config
from hos_jax.data.dataset import open_dataset
from hos_jax.data.provenance import Provenance
from hos_jax.inference import storage
from hos_jax.training.checkpoints import Checkpoints
from hos_jax.training.trainer import Trainer
from hos_jax.training.workdir import check_same_run
from ish_jax.io.files import resolve_path
from tests.hos.support import flatten_values, read_weights

RUN = Path(__file__).parent / "stored" / "format1"
IMAGES = np.random.RandomState(0).randint(0, 256, (6, 64, 32, 3)).astype(np.uint8)


def test_a_format_1_model_gives_its_embeddings():
    embeddings = hos_jax.load(RUN, "float32").embed(IMAGES, "infrared")
    np.testing.assert_allclose(embeddings, np.load(RUN / "embeddings.npy"), atol=1e-4)


def test_a_format_1_run_can_continue(people, tmp_path):
    workdir, record = (
        resolve_path(shutil.copytree(RUN, tmp_path / "run")),
        json.loads((RUN / "config.json").read_text()),
    )
    config = parse_config(record["config"])
    config.data.root = str(people)
    check_same_run(workdir, config, Provenance(content_digest=record["data_digest"]))
    step, state = Checkpoints(workdir / "checkpoints").restore(
        Trainer(config, open_dataset(config.data), workdir).get_abstract_state
    )
    assert step == 12
    np.testing.assert_array_equal(flatten_values(state.variables), read_weights(RUN))


def test_a_newer_format_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(storage, "FORMAT_VERSION", 0)
    with pytest.raises(hos_jax.InputError, match="format 1, which needs a newer release"):
        hos_jax.load(RUN)
