"""The layouts and tracklet scoring of HITSZ-VCM and BUPTCampus, on generated directory trees."""

import itertools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

import hos_jax
from hos_jax import InputError, check
from hos_jax.config import DataConfig
from hos_jax.data.dataset import detect_layout, open_dataset, read_dataset
from hos_jax.data.layouts import prepared
from hos_jax.report.data import compute_report_data
from hos_jax.scoring.evaluation import evaluate
from tests.hos.equations import l2_normalize

# The frames that each benchmark's test code takes from a tracklet, by its length.
VCM_FRAMES = {11: None, 12: [0, 2, 4, 6, 8, 10], 13: [0, 3, 6, 9, 12, 12]}
BUPT_FRAMES = {4: [0, 0, 0, 1, 1, 2, 2, 2, 3, 3], 15: [0, 1, 3, 4, 6, 7, 9, 10, 12, 13]}


def write_frames(paths, rng):
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    pattern = rng.integers(0, 200, (4, 2, 3))
    for path in paths:
        Image.fromarray((pattern + rng.integers(0, 56, pattern.shape)).astype(np.uint8)).save(path)


@pytest.fixture(scope="module")
def vcm(tmp_path_factory):
    """The root, and the identity, modality, camera and expected frames of each test tracklet."""
    root, rng, expected = tmp_path_factory.mktemp("vcm"), np.random.default_rng(0), []
    (root / "info").mkdir()
    for split, identities in (("train", (1, 2)), ("test", (3, 4, 5))):
        names, lines = [], []
        for identity, modality, (camera, length) in itertools.product(identities, (2, 1), enumerate(VCM_FRAMES, 1)):
            directory = root / f"{identity:04d}" / ("ir" if modality == 1 else "rgb") / f"D{camera}"
            paths = [directory / f"{frame}.png" for frame in range(length)]
            write_frames(paths, rng)
            lines.append(f"{modality} {len(names) + 1} {len(names) + length} {identity} {camera}")
            names += [f"{identity:04d}M{modality}D{camera}T1F{path.name}" for path in paths]
            if split == "test" and VCM_FRAMES[length]:
                expected.append((identity, modality == 1, camera, [paths[frame] for frame in VCM_FRAMES[length]]))
        (root / f"info/{split}_name.txt").write_text("\n".join(names) + "\n")
        (root / f"info/track_{split}_info.txt").write_text("\n".join(lines) + "\n")
    query_numbers = [str(number) for number, line in enumerate(lines, 1) if line.startswith("1")]
    (root / "info/query_IDX.txt").write_text(" ".join(query_numbers))
    return root, expected


@pytest.fixture(scope="module")
def bupt(tmp_path_factory):
    """The root, and the identity, modality, role and expected frames of each test tracklet."""
    root, rng, expected, frame_paths = tmp_path_factory.mktemp("bupt"), np.random.default_rng(1), [], {}
    for role, identities, camera, length in (
        ("train", "12", "LS3", 4),
        ("train_auxiliary", "9", "LS3", 4),
        ("query", "345", "LS3", 15),
        ("gallery", "3456", "G25", 4),
    ):
        for identity, modality in itertools.product(identities, ("RGB", "IR")):
            names = [f"{identity}/{modality}/{camera}/1_{frame}.png" for frame in range(length)]
            write_frames([root / "DATA" / name for name in names], rng)
            frame_paths.setdefault(identity, {}).setdefault(modality, {})[camera] = {"1": names}
            if role in ("query", "gallery"):
                frames = [root / "DATA" / names[frame] for frame in BUPT_FRAMES[length]]
                expected.append((identity, modality == "IR", role, frames))
        modalities = ["RGB/IR"] if role.startswith("train") else ["RGB", "IR"]
        lines = [f"{identity} {modality} {camera} 1\n" for identity in identities for modality in modalities]
        (root / f"{role}.txt").write_text("".join(lines))
    (root / "data_paths.json").write_text(json.dumps(frame_paths))
    return root, expected


def create_config(root):
    return DataConfig(detect_layout(str(root)), str(root))


def list_rows(dataset):
    table = dataset.table
    names = ["/".join(Path(path).parts[-4:]) for path in table.path]
    return [names, *(getattr(table, name).tolist() for name in ("identity", "camera", "infrared", "split", "track"))]


@pytest.mark.parametrize("layout", ["vcm", "bupt"])
def test_scores_rank_mean_embeddings_of_sampled_frames_under_benchmark_rule(layout, model, request):
    root, tracklets = request.getfixturevalue(layout)
    config = create_config(root)
    assert config.layout == hos_jax.load_config(layout).data.layout == layout
    table = open_dataset(config).table
    assert table.path[table.get_indices("test")].tolist() == [str(path) for *_, paths in tracklets for path in paths]
    assert table.get_identities("train").astype(int).tolist() == [1, 2]

    identities, is_infrared, labels = (np.array(column) for column in list(zip(*tracklets, strict=True))[:3])
    embeddings = l2_normalize(
        np.array([model.embed(paths, "ir" if infrared else "rgb").mean(0) for _, infrared, _, paths in tracklets])
    )
    for infrared, actual in zip((False, True), evaluate(model, config)["searches"], strict=True):
        precisions, first_ranks = [], []
        for query in np.flatnonzero((is_infrared == infrared) & (labels.astype(str) != "gallery")):
            is_match = identities == identities[query]
            is_ranked = labels == "gallery" if layout == "bupt" else ~(is_match & (labels == labels[query]))
            is_ranked &= is_infrared != infrared
            similarities = embeddings[is_ranked] @ embeddings[query]
            precisions.append(average_precision_score(is_match[is_ranked], similarities))
            first_ranks.append(is_match[is_ranked][np.argsort(-similarities)].argmax())
        assert actual["queries"] == len(precisions) == {"vcm": 6, "bupt": 3}[layout]
        assert actual["mAP"] == pytest.approx(np.mean(precisions))
        assert actual["cmc"] == pytest.approx([np.mean(np.array(first_ranks) <= rank) for rank in range(20)])


def test_vcm_rule_hides_own_camera_and_ranks_tracklets_not_identities():
    arguments = [[0.1, 0.2, 0.3, 0.4]], ["a"], ["a", "b", "b", "a"], [1], [1, 2, 2, 2]
    assert hos_jax.score(*arguments, protocol="vcm").cmc[:3].tolist() == [0, 0, 1]
    assert hos_jax.score(*arguments, protocol="llcm").cmc[:3].tolist() == [0, 1, 1]


def test_check_and_report_count_tracklets(bupt, model, capsys):
    check.main([str(bupt[0])])
    assert "infrared to visible, tracklets: 3 queries, 4 gallery tracklets" in capsys.readouterr().out
    run = compute_report_data(model, create_config(bupt[0]), flip=True)
    assert [len(direction.sorted_queries) for direction in run.directions] == [3, 3]
    assert [pairs.mismatch_counts.sum() for pairs in run.pairs.values()] == [9, 9]


@pytest.mark.parametrize("layout", ["vcm", "bupt"])
def test_resaved_lists_and_split_directories_give_the_same_table(layout, request, tmp_path):
    original = request.getfixturevalue(layout)[0]
    root = shutil.copytree(original, tmp_path / "copy")
    for file in (*root.glob("*.txt"), *root.glob("info/*")):
        file.write_bytes(("\ufeff" + file.read_text().replace(" ", " \t").replace("\n", " \r\n\r\n")).encode())
    for directory in root.glob("000?"):
        shutil.move(directory, root / ("Train" if int(directory.name) <= 2 else "Test") / directory.name)
    dataset = read_dataset(create_config(root))
    assert list_rows(dataset) == list_rows(read_dataset(create_config(original)))
    assert all(Path(path).is_file() for path in dataset.table.path)


@pytest.mark.parametrize(
    ("layout", "name", "content", "message"),
    [
        ("vcm", "info/track_test_info.txt", "1 1 12 3\n" * 18, "line 1: expected modality, start, end"),
        ("vcm", "info/track_train_info.txt", "\n1 140 160 1 1", "line 2: expected frames between 1 and 144"),
        ("vcm", "info/train_name.txt", "a.jpg\n" * 144, "line 12: expected a name of the form"),
        ("vcm", "info/query_IDX.txt", "0 1", "numbers from 1 to 18; got '0'"),
        ("bupt", "query.txt", "3 Thermal LS3 1", "line 1: expected identity, RGB"),
        ("bupt", "query.txt", "3 IR LS3 2", "whose IR frames data_paths.json lists"),
        ("bupt", "query.txt", "3 IR LS3 1", "No query can have a match in 'visible to infrared"),
        ("bupt", "gallery.txt", "\n", "gallery.txt is empty"),
        ("bupt", "train.txt", "3 RGB/IR G25 1", "both the train and test splits: 3"),
        ("bupt", "data_paths.json", '{"1": ', "not valid JSON"),
        ("bupt", "data_paths.json", "[]", "train.txt, line 1"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_list_is_named(layout, name, content, message, request):
    root = request.getfixturevalue(layout)[0]
    original = (root / name).read_bytes()
    try:
        (root / name).write_text(content)
        with pytest.raises(InputError, match=message):
            open_dataset(create_config(root))
    finally:
        (root / name).write_bytes(original)


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="TensorFlow Datasets has no Python 3.15 build")
def test_prepared_dataset_keeps_tracklets(bupt, tmp_path):
    original = open_dataset(create_config(bupt[0]))
    restored = open_dataset(create_config(prepared.write_prepared_dataset(original, str(tmp_path))))
    assert list_rows(restored) == list_rows(original)
    np.testing.assert_equal(restored.protocols, original.protocols)
