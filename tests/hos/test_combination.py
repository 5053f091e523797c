"""Training on, and scoring, several datasets at once."""

import shutil

import numpy as np
import pytest
from PIL import Image

import hos_jax
from hos_jax import InputError, check
from hos_jax.config import DataConfig
from hos_jax.data.combination import combine_datasets, get_dataset_names, split_roots
from hos_jax.data.dataset import open_dataset, open_evaluation_dataset
from hos_jax.data.layouts.prepared import write_prepared_dataset
from hos_jax.data.provenance import compute_provenance
from hos_jax.data.table import Dataset, EvaluationProtocol, ImageTable, Row
from hos_jax.scoring.evaluation import evaluate
from tests.hos.support import create_tiny_config


def write_manifest(directory, splits, seed):
    """Writes an image in each modality for each identity in `splits`, which maps it to its split or to None."""
    directory.mkdir(exist_ok=True)
    rng, lines = (
        np.random.default_rng(seed),
        ["path,identity,modality,camera" + (",split" if any(splits.values()) else "")],
    )
    for identity, split in splits.items():
        for modality in ("visible", "infrared"):
            Image.fromarray(rng.integers(0, 256, (8, 4, 3), np.uint8)).save(directory / f"{identity}{modality}.png")
            lines.append(f"{identity}{modality}.png,{identity},{modality},gate" + (f",{split}" if split else ""))
    (directory / "people.csv").write_text("\n".join(lines))
    return directory / "people.csv"


@pytest.fixture
def manifests(tmp_path):
    """Two datasets without splits, with the same identity names and camera name."""
    return [write_manifest(tmp_path / name, dict.fromkeys(range(8)), seed) for seed, name in enumerate("ab")]


def create_config(*roots):
    return DataConfig("custom", ",".join(map(str, roots)))


def test_run_scores_each_test_split_as_evaluate_does_alone_and_resumes_after_a_move(people, tmp_path):
    # 3 + 3 training identities, as many as `run` has, so that its compiled step is reused.
    roots = [shutil.copytree(people, tmp_path / "data/regdb")]
    for file in roots[0].glob("idx/train_*_1.txt"):
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:9]))
    splits = dict.fromkeys(["0000", "0006", "0007"], "train") | dict.fromkeys(["0001", "0008", "-1"], "test")
    roots.append(write_manifest(tmp_path / "data/site", splits, seed=0))
    results = hos_jax.fit(create_tiny_config(f"{roots[0]},{roots[1]}", max_steps=2), tmp_path / "run")

    model = hos_jax.load(tmp_path / "run")
    assert model.stored.trained_on.identities == ("1/0000", "1/0001", "1/0002", "2/0000", "2/0006", "2/0007")
    expected = [
        scores | {"name": f"{name}: {scores['name']}"}
        for name, data in (
            ("regdb (synthetic)", DataConfig(root=str(roots[0]))),
            ("people.csv", create_config(roots[1])),
        )
        for scores in evaluate(model, data)["searches"]
    ]
    assert results["searches"] == expected
    assert not results["synthetic"]

    moved = shutil.move(tmp_path / "data", tmp_path / "moved, twice")
    config = create_tiny_config(f'"{moved}/regdb", "{moved}/site/people.csv"', max_steps=3)
    assert hos_jax.fit(config, tmp_path / "run")["resumed_from_step"] == 2


def test_each_dataset_is_split_as_it_is_alone_with_separate_identities_and_cameras(manifests, capsys):
    config = create_config(*manifests)
    dataset, alone = open_dataset(config), [open_dataset(create_config(file)).table for file in manifests]
    table = dataset.table
    assert table.split.tolist() == [*alone[0].split, *alone[1].split]
    assert len(set(table.identity)) == 16
    assert set(table.camera[table.get_indices("train")]) == {"1/gate", "2/gate"}
    assert dataset.protocols[2].name == "b/people.csv: visible to infrared"
    test_table = open_evaluation_dataset(config, compute_provenance(dataset)).table
    assert test_table.path.tolist() == table.path[table.get_indices("test")].tolist()
    check.main([config.root])
    assert capsys.readouterr().out.count("Layout: custom") == 2


def test_identities_of_a_combination_are_seen_by_name_in_their_own_dataset(manifests):
    dataset = open_dataset(create_config(*manifests))
    trained_on = compute_provenance(dataset)
    write_manifest(manifests[1].parent, dict.fromkeys(range(8)), seed=7)  # other images of the same people
    actual = open_evaluation_dataset(create_config(manifests[1]), trained_on).table.get_identities("test")
    assert [f"2/{name}" for name in actual] == [name for name in dataset.table.get_identities("test") if "2/" in name]


def test_dataset_without_test_split_adds_only_training_identities(manifests, tmp_path):
    extra = [write_manifest(tmp_path / name, {"x": "train"}, seed) for seed, name in enumerate("cd", 2)]
    config = create_config(extra[0], manifests[0])
    dataset = open_dataset(config)
    assert "1/x" in dataset.table.get_identities("train")
    evaluated = open_evaluation_dataset(config, compute_provenance(dataset))
    assert (len(evaluated.protocols), evaluated.root) == (2, dataset.root)
    with pytest.raises(InputError, match=r"None of the datasets .* has a test split"):
        open_dataset(create_config(*extra))


def test_invalid_combinations_are_rejected(manifests, tmp_path):
    first = manifests[0]
    copy = shutil.copytree(first.parent, tmp_path / "copy") / first.name
    tracks = manifests[1].with_name("tracks.csv")
    tracks.write_text(manifests[1].read_text().replace("identity", "track"))
    for second, message in (
        (copy, "16 images are in both"),
        (f"{first.parent}/./{first.name}", "lists a dataset twice"),
        (tmp_path / "missing.csv", r"No dataset at .*missing.csv"),
        (tracks, "cannot be combined"),
    ):
        with pytest.raises(InputError, match=message):
            open_dataset(create_config(first, second))
    with pytest.raises(InputError, match="Prepare each one"):
        write_prepared_dataset(open_dataset(create_config(*manifests)), str(tmp_path / "tfds"))


def test_combination_keeps_test_camera_numbers_and_offsets_tracklets():
    table = ImageTable.from_rows(Row("", "7", camera, camera == "3", "test") for camera in "3311")
    protocol = EvaluationProtocol("p", "sysu", np.array([0]), [np.array([2])], np.arange(4).reshape(2, 2))
    combined = combine_datasets([Dataset(root, "sysu", table, [protocol], False) for root in ("/a", "/b")])
    assert "".join(combined.table.camera) == "33113311"
    np.testing.assert_equal(tuple(combined.protocols[1]), ("b: p", "sysu", [4], [[6]], [[4, 5], [6, 7]]))


def test_existing_path_with_comma_is_one_dataset(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a,b").mkdir()
    assert split_roots(f"{tmp_path}/a,b") == [f"{tmp_path}/a,b"]
    assert split_roots(f"{tmp_path}/c,d") == [f"{tmp_path}/c,d"]
    assert get_dataset_names(["/x/a/1.0.0", "/x/b/1.0.0", "/x/c"]) == ["a/1.0.0", "b/1.0.0", "x/c"]
