"""Image encoders, their cache, manifests, and the commands from images to ranked results."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from ish_jax import CodeIndex, Dinov2Encoder, SetHasher, evaluate, fit, image_features, index, read_sets, search
from ish_jax.encoders.images import get_image_encoder
from ish_jax.io.files import get_cache_directory

FILES = ["--model=model.npz", "--index=index.npz"]
COLORS = {"ann": (200, 30, 30), "bob": (30, 200, 30), "cy": (30, 30, 200), "di": (200, 200, 30)}


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """Replaces the hub's DINOv2 with one random block of 64 channels."""
    shapes = {
        "embeddings.cls_token": (1, 1, 64),
        "embeddings.position_embeddings": (1, 17, 64),
        "embeddings.patch_embeddings.projection.weight": (64, 3, 14, 14),
        "embeddings.patch_embeddings.projection.bias": (64,),
    }
    layers = {f"attention.attention.{name}": (64, 64) for name in ("query", "key", "value")}
    layers |= {
        "attention.output.dense": (64, 64),
        "mlp.fc1": (256, 64),
        "mlp.fc2": (64, 256),
        "norm1": (64,),
        "norm2": (64,),
    }
    for name, shape in {
        "layernorm": (64,),
        **{f"encoder.layer.0.{key}": value for key, value in layers.items()},
    }.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes |= {f"encoder.layer.0.layer_scale{number}.lambda1": (64,) for number in (1, 2)}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "weights")
    monkeypatch.setenv("HOS_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("ish_jax.encoders.dinov2.download_file", lambda *arguments: str(tmp_path / "weights"))
    get_image_encoder.cache_clear()
    yield tensors
    get_image_encoder.cache_clear()


@pytest.fixture
def tracks(tmp_path, monkeypatch):
    """Writes data/tracks/LABEL/SET/IMAGE. Each label has a color."""
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")
    rng = np.random.default_rng(0)
    for label, color in COLORS.items():
        for track, frame in np.ndindex(2, 3):
            path = tmp_path / f"data/tracks/{label}/{track}/{frame}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((color + rng.integers(20, size=(24, 24, 3))).astype(np.uint8)).save(path)


def compute_mean_colors(images):
    return [np.mean(image, axis=(0, 1)) for image in images]


def test_dinov2_features_equal_transformers_for_each_aspect_ratio(weights):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=64, num_hidden_layers=1, num_attention_heads=1, image_size=56)
    model = transformers.Dinov2Model.from_pretrained(
        None, config=config, state_dict={name: torch.tensor(value) for name, value in weights.items()}
    ).eval()
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in ((168, 70), (112, 112), (168, 70))]
    for image, actual in zip(images, image_features(images, Dinov2Encoder()), strict=True):
        pixels = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        tokens = model(torch.tensor(pixels).float().permute(2, 0, 1)[None]).last_hidden_state[0].detach().numpy()
        expected = np.concatenate([part / np.linalg.norm(part) for part in (tokens[0], tokens[1:].mean(0))])
        np.testing.assert_allclose(actual, expected / 2**0.5, atol=1e-3)


def test_cache_skips_known_pixels_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("HOS_JAX_CACHE", str(tmp_path))
    counts = []

    def encode(images):
        counts.append(len(images))
        return compute_mean_colors(images)

    def compute_features(*values):
        for position, value in enumerate(values):
            Image.new("L", (4, 4), value).save(tmp_path / f"{position}.png")
        features = image_features([tmp_path / f"{position}.png" for position in range(len(values))], encode)
        assert features.tolist() == [3 * [value] for value in values]

    encode.cache_key = "mean color"
    compute_features(1, 2, 2)
    compute_features(2, 3, 1)
    (path,) = (tmp_path / "features").iterdir()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE features SET vector = zeroblob(12)")
    compute_features(1, 2, 3)
    path.write_bytes(1000 * b"x")
    compute_features(1)
    assert counts == [2, 1, 3, 1]


def test_encoder_result_of_wrong_shape_is_rejected():
    with pytest.raises(ValueError, match=r"shape \(2, d\); got \(1, 3\)"):
        image_features(2 * [Image.new("L", (4, 4))], lambda images: np.ones((1, 3)))


def test_three_commands_rank_image_directories(weights, tracks, tmp_path, monkeypatch, capsys):
    fit.main(["tracks", "--out=model.npz"])
    assert "mAP of the codes on held-out classes: " in capsys.readouterr().out
    assert SetHasher.load("model.npz").metadata["features"] == "dinov2"
    index.main(["tracks", *FILES])
    monkeypatch.chdir(shutil.move(tmp_path / "data", tmp_path / "moved"))
    capsys.readouterr()

    def draw_tile_colors():
        search.main(["tracks/bob/1", *FILES, "--top=2", "--format=json", "--picture=ranks.png", "--overwrite"])
        return np.asarray(Image.open("ranks.png"))[70, [70, 230, 370]]

    np.testing.assert_allclose(draw_tile_colors(), 3 * [COLORS["bob"]], atol=25)
    first, second = json.loads(capsys.readouterr().out)[0]["matches"]
    assert (first["id"], first["distance"], second["id"]) == ("bob/1", 0, "bob/0")
    assert second["similarity"] <= first["similarity"] == pytest.approx(1, abs=1e-4)
    shutil.move("tracks/bob/0/1.png", "moved.png")
    assert draw_tile_colors()[2].tolist() == [221, 221, 221]
    capsys.readouterr()
    shutil.copy("tracks/ann/0/1.png", "tracks/bob/0/1.png")
    with pytest.raises(SystemExit, match="images changed after indexing: bob/0"):
        draw_tile_colors()
    assert [match["id"] for match in json.loads(capsys.readouterr().out)[0]["matches"]] == ["bob/1"]
    with pytest.raises(SystemExit, match="Pass --overwrite"):
        search.main(["tracks/bob/1", *FILES, "--picture=tracks/ann/0/0.png"])
    with pytest.raises(SystemExit, match="could be an input"):
        search.main(["tracks/bob/1", *FILES, "--picture=tracks/bob/1/0.png", "--overwrite"])
    assert any(get_cache_directory("features").iterdir())
    index.main([*FILES, "--remove", "bob/0"])
    assert not any(get_cache_directory("features").iterdir())
    assert "bob/0" not in CodeIndex.load("index.npz").thumbnails


def test_evaluate_excludes_each_query_from_its_own_results(weights, tracks, tmp_path, capsys):
    fit.main(["tracks", "--out=model.npz", "--bits=32"])
    shutil.rmtree("tracks/di/1")
    capsys.readouterr()
    evaluate.main(["tracks", "--model=model.npz", "--format=json"])
    result = json.loads(capsys.readouterr().out)
    assert (result["query_count"], result["unmatched_query_count"]) == (6, 1)
    assert result["training_query_count"] == 7
    assert result["reranked"] == {"mAP": 1, "top1": 1}
    shutil.copytree("tracks/ann", "queries/bob")
    shutil.copy("tracks/ann/0/0.png", "queries/bob/1/0.png")
    evaluate.main(["queries", "tracks", "--model=model.npz"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].endswith(" 0.000")
    assert lines[-1].startswith("1 of the queries are training sets")


@pytest.mark.parametrize(
    ("path", "expected"), [("tracks/ann", "2 sets of 2 classes"), ("tracks/ann/0", "3 sets without labels")]
)
def test_fit_accepts_shallow_directories(path, expected, weights, tracks, capsys):
    fit.main([path, "--out=model.npz"])
    assert expected in capsys.readouterr().out


def test_manifest_gives_sets_labels_and_boxes(tracks, tmp_path):
    Image.fromarray(np.repeat(np.uint8([[10, 90]]), 4, axis=1).repeat(4, axis=0)).save("frame.png")
    (tmp_path / "data/list.csv").write_text(
        "Path;Track;Camera;Label;Split;x;y;w;h\nframe.png;1;a;ann;train;0;0;4;4\nframe.png;1;b;bob;test;4;0;4;4\n"
        "tracks\\ann\\0\\0.png;1;a;ann;train\ntracks/cy/0/0.png;-1;a;cy;train\n"
    )
    actual = read_sets("list.csv", compute_mean_colors)
    assert (actual.ids, actual.labels) == (["a/1", "b/1", "tracks/cy/0/0.png"], ["ann", "bob", "cy"])
    assert [(len(points), points[0, 0]) for points in actual.sets[:2]] == [(2, 10), (1, 90)]
    assert read_sets("list.csv", compute_mean_colors, split="train").labels == ["ann", "cy"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,set\na.png,1\nb.png,\n", "line 3: the set is ''"),
        ("path,track\na.png,NaN\n", "line 2: the track is 'NaN'"),
        ("path,set\na.png,1\na.png,2\n", "listed earlier with other values"),
        ("path,set,label\na.png,1,x\nb.png,1,y\n", "more than one label"),
        ("path,set\nmissing.png,1\n", r"missing\.png"),
        ("path,set\n", "lists no images"),
    ],
)
def test_invalid_manifest_names_cause(text, message, tmp_path):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_sets(tmp_path / "list.csv", compute_mean_colors)


def test_numeric_column_named_path_is_a_dimension(tmp_path):
    (tmp_path / "points.csv").write_text("set,path,x\na,1.5,2\n")
    assert read_sets(tmp_path / "points.csv").sets[0].tolist() == [[1.5, 2]]
