"""Damage to model files, checkpoints and run configs gives the original content or an InputError."""

import contextlib
import json
import shutil
import stat

import jax
import numpy as np
import pytest
import safetensors.numpy

import hos_jax
from hos_jax import InputError
from hos_jax.data.dataset import open_dataset
from hos_jax.data.provenance import Provenance
from hos_jax.inference.storage import MODEL_FILE, read_model, save_model
from hos_jax.training.checkpoints import DIGEST_FILE, Checkpoints
from hos_jax.training.logs import read_metrics
from hos_jax.training.run import read_finished_results
from hos_jax.training.trainer import Trainer
from hos_jax.training.workdir import check_same_run, lock_workdir
from ish_jax.io.files import resolve_path
from tests.damage import damage_bytes
from tests.hos.support import ROOT, create_tiny_config, flatten_values, read_weights

FORMAT_1_RUN = ROOT / "tests/hos/stored/format1"
FORMAT_2_RUN = ROOT / "tests/hos/stored/format2"
TRAINING_DATA = Provenance(content_digest="0123456789abcdef")


def create_state(step):
    return {"weights": np.random.default_rng(step).normal(size=(64, 64)).astype(np.float32), "count": np.arange(step)}


def restore_checkpoint(directory):
    def get_abstract_state(step):
        return jax.tree.map(np.zeros_like, create_state(step))

    checkpoints = Checkpoints(resolve_path(directory))
    try:
        return checkpoints.restore(get_abstract_state)
    finally:
        checkpoints.close()


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def saved_checkpoints(tmp_path_factory):
    """A directory in which steps 1, 2 and 3 were saved."""
    directory = tmp_path_factory.mktemp("saved") / "checkpoints"
    checkpoints = Checkpoints(resolve_path(directory))
    for step in (1, 2, 3):
        checkpoints.save(step, create_state(step))
    checkpoints.close()
    return directory


@pytest.fixture
def checkpoint_directory(saved_checkpoints, tmp_path):
    return shutil.copytree(saved_checkpoints, tmp_path / "checkpoints")


@pytest.fixture
def model_file(tmp_path):
    save_model(tmp_path / MODEL_FILE, read_model(FORMAT_1_RUN))
    return tmp_path / MODEL_FILE


def test_format_2_model_gives_stored_embeddings():
    images = np.random.RandomState(0).randint(0, 256, (6, 64, 32, 3)).astype(np.uint8)
    model = hos_jax.load(FORMAT_2_RUN, "float32")
    np.testing.assert_allclose(model.embed(images, "infrared"), np.load(FORMAT_2_RUN / "embeddings.npy"), atol=1e-4)
    assert model.fingerprint == "18d8b9e26b1cc8c3"
    assert len(model.stored.trained_on.content_hashes) > 0


def test_format_2_run_resumes(people, tmp_path):
    workdir, config = resolve_path(shutil.copytree(FORMAT_2_RUN, tmp_path / "run")), create_tiny_config(people)
    check_same_run(workdir, config, read_model(workdir).trained_on)
    trainer = Trainer(config, open_dataset(config.data), workdir)
    step, state = Checkpoints(workdir / "checkpoints").restore(trainer.get_abstract_state)
    assert step == 12
    np.testing.assert_array_equal(flatten_values(state.variables), read_weights(FORMAT_2_RUN))


@pytest.mark.parametrize("version", [2, 3])
def test_damaged_model_file_gives_original_content_or_error(model_file, version):
    if version == 3:
        shutil.copyfile(FORMAT_2_RUN.with_name("format3") / MODEL_FILE, model_file)
    content, expected, rng = model_file.read_bytes(), read_model(model_file), np.random.default_rng(0)
    header_size = 8 + int.from_bytes(content[:8], "little")
    error_count = 0
    for limit in [None, header_size, 2000] * 100:  # anywhere, in the header, in the record
        model_file.write_bytes(damage_bytes(content, rng, limit))
        try:
            actual = read_model(model_file)
        except InputError as error:
            assert str(model_file) in str(error)
            error_count += 1
            continue
        assert (actual.config, actual.num_classes, actual.origin) == (
            expected.config,
            expected.num_classes,
            expected.origin,
        )
        np.testing.assert_array_equal(flatten_values(actual.variables), flatten_values(expected.variables))
    assert error_count > 290


@pytest.mark.parametrize(
    ("original", "damaged"), [(b"stage3", b"stage7"), (b"paper", b"papes"), (b"hyperedges", b"hyperedgez")]
)
def test_format_1_model_with_damaged_name_raises_input_error(tmp_path, original, damaged):
    (tmp_path / MODEL_FILE).write_bytes((FORMAT_1_RUN / MODEL_FILE).read_bytes().replace(original, damaged, 1))
    with pytest.raises(InputError, match="is damaged"):
        hos_jax.load(tmp_path).embed(np.zeros((8, 8), np.uint8), "visible")


def test_deeply_nested_json_is_reported_as_damage(checkpoint_directory, tmp_path):
    text = "[" * 1_000_000
    safetensors.numpy.save_file({}, tmp_path / MODEL_FILE, {"hos_jax": text})
    for file in (tmp_path / "config.json", tmp_path / "metrics.jsonl", checkpoint_directory / "3" / DIGEST_FILE):
        file.write_text(text + "\n")
    with pytest.raises(InputError, match="is damaged"):
        read_model(tmp_path)
    with pytest.raises(InputError, match="missing, damaged"):
        check_same_run(resolve_path(tmp_path), create_tiny_config(), TRAINING_DATA)
    assert read_metrics(resolve_path(tmp_path)) == []
    assert restore_checkpoint(checkpoint_directory)[0] == 2


def test_damaged_results_are_never_reused(people, run, tmp_path):
    config, rng = create_tiny_config(people), np.random.default_rng(0)
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    content, expected = (run / "results.json").read_bytes(), read_finished_results(config, resolve_path(tmp_path))
    for _ in range(60):
        (tmp_path / "results.json").write_bytes(damage_bytes(content, rng))
        with contextlib.suppress(InputError):
            actual = read_finished_results(config, resolve_path(tmp_path))
            assert actual is None or actual["searches"] == expected["searches"]
    (tmp_path / "results.json").write_bytes(content.replace(b'"mINP": 0.', b'"mINP": 1.'))
    assert read_finished_results(config, resolve_path(tmp_path)) is None


def test_model_file_without_its_digest_is_refused(model_file):
    with safetensors.safe_open(model_file, "numpy") as stored:
        record_text = stored.metadata()["hos_jax"]
    safetensors.numpy.save_file(safetensors.numpy.load(model_file.read_bytes()), model_file, {"hos_jax": record_text})
    with pytest.raises(InputError, match="damaged"):
        read_model(model_file)


def test_model_file_is_private(model_file):
    assert stat.S_IMODE(model_file.stat().st_mode) == 0o600


def test_damage_to_any_checkpoint_file_restores_previous_step(saved_checkpoints, tmp_path, caplog):
    rng = np.random.default_rng(0)
    assert sorted(path.name for path in saved_checkpoints.glob("[0-9]*")) == ["2", "3"]
    for index, original_file in enumerate(list_files(saved_checkpoints / "3") * 2):
        directory = shutil.copytree(saved_checkpoints, tmp_path / str(index) / "checkpoints")
        file = directory / original_file.relative_to(saved_checkpoints)
        file.write_bytes(damage_bytes(file.read_bytes() or b"empty", rng))
        step, state = restore_checkpoint(directory)
        assert step == 2 or file.name == DIGEST_FILE, file  # Damage to its whitespace is harmless.
        np.testing.assert_array_equal(flatten_values(state), flatten_values(create_state(step)))
        assert len(list(directory.parent.glob("damaged-checkpoint-3-*"))) == 3 - step
    assert "step 3 is damaged" in caplog.text


def test_damaged_older_checkpoint_does_not_affect_newest(checkpoint_directory):
    for file in list_files(checkpoint_directory / "2"):
        file.write_bytes(b"\xff{")
    assert restore_checkpoint(checkpoint_directory)[0] == 3


def test_run_with_only_damaged_checkpoints_is_refused_and_unchanged(checkpoint_directory):
    for step in ("2", "3"):
        max(list_files(checkpoint_directory / step), key=lambda file: file.stat().st_size).unlink()
    files = list_files(checkpoint_directory.parent)
    with pytest.raises(InputError, match=r"Every checkpoint .* is damaged"):
        restore_checkpoint(checkpoint_directory)
    assert list_files(checkpoint_directory.parent) == files


def test_checkpoint_without_digests_restores(checkpoint_directory):
    (checkpoint_directory / "3" / DIGEST_FILE).unlink()
    step, state = restore_checkpoint(checkpoint_directory)
    np.testing.assert_array_equal(flatten_values(state), flatten_values(create_state(3)))
    assert step == 3


@pytest.mark.parametrize("error", [MemoryError(), PermissionError("denied"), RuntimeError("RESOURCE_EXHAUSTED")])
def test_load_error_does_not_move_intact_checkpoint(checkpoint_directory, monkeypatch, error):
    def raise_error(*_):
        raise error

    files = list_files(checkpoint_directory.parent)
    monkeypatch.setattr("orbax.checkpoint.v1.training.Checkpointer.load", raise_error)
    with pytest.raises(InputError, match=type(error).__name__):
        restore_checkpoint(checkpoint_directory)
    assert list_files(checkpoint_directory.parent) == files


def test_damaged_run_config_never_accepts_another_run(tmp_path):
    workdir, config, rng = resolve_path(tmp_path), create_tiny_config(seed=1), np.random.default_rng(0)
    with lock_workdir(workdir, config, TRAINING_DATA):
        (tmp_path / "checkpoints/1").mkdir(parents=True)
    content = (tmp_path / "config.json").read_bytes()
    other_config = create_tiny_config(seed=0)
    damaged_contents = [damage_bytes(content, rng) for _ in range(300)]
    assert b'"seed": 1' in content
    for damaged in [*damaged_contents, content.replace(b'"seed": 1', b'"seed": 0')]:
        (tmp_path / "config.json").write_bytes(damaged)
        with pytest.raises(InputError):
            check_same_run(workdir, other_config, TRAINING_DATA)


def test_lock_removes_only_temporary_files_of_run(tmp_path):
    user_files = [tmp_path / name for name in (".x.partial", ".notes.txt.123.partial", ".model.partial")]
    for file in [*user_files, tmp_path / ".model.safetensors.0123456789abcdef.partial"]:
        file.write_text("content")
    with lock_workdir(resolve_path(tmp_path), create_tiny_config(), TRAINING_DATA):
        assert sorted(tmp_path.glob(".*.partial")) == sorted(user_files)


def test_lock_does_not_rewrite_unchanged_config(tmp_path):
    inodes = []
    for max_steps in (1, 1, 2):
        with lock_workdir(resolve_path(tmp_path), create_tiny_config(max_steps=max_steps), TRAINING_DATA):
            inodes.append((tmp_path / "config.json").stat().st_ino)
    assert inodes[0] == inodes[1] != inodes[2]


def test_read_metrics_skips_damaged_and_unfinished_lines(tmp_path, caplog):
    lines = [json.dumps({"step": step}).encode() for step in (1, 2)]
    (tmp_path / "metrics.jsonl").write_bytes(b"\n".join([lines[0], b"\0\0\xff", b"[]", lines[1], b'{"step": 3']))
    assert read_metrics(resolve_path(tmp_path)) == [{"step": 1}, {"step": 2}]
    assert "line 2" in caplog.text
