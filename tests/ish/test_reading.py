"""Image features, and the files that users bring."""

import numpy as np
import pytest
from PIL import Image
from scipy.fft import dctn

from ish_jax import image_features, read_sets


def test_gist_finds_the_scale_orientation_and_position_of_stripes():
    wave = 128 + 100 * np.sin(2 * np.pi * 0.3 * np.arange(32))
    upright = np.tile(wave, (32, 1)).astype(np.uint8)
    top_only = np.where(np.arange(32)[:, None] < 8, upright, 128).astype(np.uint8)
    coarse = np.tile(128 + 100 * np.sin(2 * np.pi * 0.16 * np.arange(32)), (32, 1)).astype(np.uint8)
    energies = image_features([upright, upright.T, coarse, top_only, upright * 0]).reshape(5, 4, 8, 4, 4)
    assert [divmod(energy.sum((2, 3)).argmax(), 8) for energy in energies[:3]] == [(0, 0), (0, 4), (1, 0)]
    assert energies[3, 0, 0, 0].min() > 5 * energies[3, 0, 0, 2].max()
    np.testing.assert_allclose(energies[4], 0, atol=1e-5)


def test_block_dct_equals_scipy():
    image = np.random.default_rng(0).integers(256, size=(80, 64), dtype=np.uint8)
    zigzag = [(0, 1), (1, 0), (2, 0), (1, 1), (0, 2), (0, 3), (1, 2), (2, 1), (3, 0), (4, 0), (3, 1), (2, 2)]
    blocks = [
        dctn(image[y : y + 16, x : x + 16] / 255, norm="ortho") for y in range(0, 80, 16) for x in range(0, 64, 16)
    ]
    expected = [block[position] for block in blocks for position in zigzag]
    np.testing.assert_allclose(image_features([image], "dct")[0], expected, atol=1e-5)


def test_features_are_independent_of_image_container(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(40, 30), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(pixels).save(tmp_path / "plain.bmp")
    Image.fromarray(pixels).convert("RGBA").save(tmp_path / "alpha.png")
    vectors = image_features([pixels, pixels[..., None], Image.fromarray(pixels), *tmp_path.iterdir(), *70 * [pixels]])
    np.testing.assert_allclose(vectors, np.tile(vectors[0], (76, 1)), atol=1e-6)


def test_directories_give_ids_and_labels(tmp_path):
    for name in (
        "ann/007/a.png",
        "ann/007/b.PNG",
        "bob/007/a.jpg",
        "ann/007/@eaDir/a.png/thumb.jpg",
        "ann/007/._a.png",
        ".git/x/a.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9)).save(tmp_path / name)
    (tmp_path / "ann/007/Thumbs.db").write_text("not an image")
    actual = read_sets(tmp_path)
    assert (actual.ids, actual.labels) == (["ann/007", "bob/007"], ["ann", "bob"])
    assert [points.shape for points in actual.sets] == [(2, 512), (1, 512)]
    assert read_sets(tmp_path / "ann/007").ids == ["007"]
    (tmp_path / "bob/007/broken.jpg").write_text("half a file")
    with pytest.raises(ValueError, match=r"broken\.jpg: not an image"):
        read_sets(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "set,label,x,y\n007,a,1.5,2\n7,b,3,-4\n007,a,5,6\n",
        '\ufeffMy sets\r\n\r\n"Set"; Label ;Y;X;\r\n007;a;2;1,5;\r\n;;;;\r\n 7;b;\u22124;3;\r\n007;;6;5',
        "x\ty\tlabel\tset\n15e-1\t2\ta\t007\n3\t-4\tb\t7\n5\t6\ta\t007\n\n",
    ],
)
def test_csv_variants_give_equal_sets(text, tmp_path):
    (tmp_path / "sets.csv").write_bytes(text.encode())
    actual = read_sets(tmp_path / "sets.csv", columns=["x", "y"])
    assert (actual.ids, actual.labels) == (["007", "7"], ["a", "b"])
    assert [points.tolist() for points in actual.sets] == [[[1.5, 2], [5, 6]], [[3, -4]]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,1,2\n", "no header row"),
        (b"set,x,y\n", "no points"),
        (b"set,x,y\na,1\n", "line 2 has 2 cells"),
        (b"set,x,y\na,1,2\na,,2\n", "line 3: '' in column 'x'"),
        (b"set,x,y\na,1,nan\n", "line 2: 'nan' in column 'y'"),
        (b"set,x,y\n,1,2\n", "no value in the 'set' column"),
        (b"set,x,x\na,1,2\n", "'x' occurs 2 times"),
        (b",set,x,y\n0,a,1,2\n", "column 1 has a value but no name"),
        (b"set;x;y\na;1,234;2\n", "decimals or thousands"),
        (b"set;x;y\na;1.234;2,5\n", "decimals or thousands"),
        (b"set,label,x,y\na,p,1,2\na,q,1,2\n", "'a' has more than one label"),
        (b"set,x,y\na,1,2\nTotal,1,2\n", "line 3: 'Total' looks like"),
        (b"set,x\na,1\n", "'y' is missing"),
        (b"set,x,y\n\xe9,1,2\n", "not UTF-8"),
        (b'x,y,set\n1,2,"a\n3,4,b\n', "line 2: a quote is not closed"),
        (b"set,x,y\n-1,1,2\n-1,3,4\n", "set id -1"),
    ],
)
def test_invalid_csv_names_cause(content, message, tmp_path):
    (tmp_path / "sets.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_sets(tmp_path / "sets.csv", columns=["x", "y"])


def test_both_npz_layouts(tmp_path):
    points, path = np.arange(24.0).reshape(2, 3, 4), tmp_path / "sets.npz"
    for arrays in (
        {"points": points, "label": [b"a", b"b"]},
        {"points": points.reshape(6, 4), "set": np.repeat([0.0, 1.0], 3), "label": np.repeat(["a", "b"], 3)},
    ):
        np.savez(path, **arrays)
        actual = read_sets(path)
        assert (actual.ids, actual.labels) == (["0", "1"], ["a", "b"])
        np.testing.assert_array_equal(actual.sets, points)
    for arrays, message in (
        ({"features": points}, "needs 'points'"),
        ({"points": points, "set": [1, 2, 3]}, r"'set' has shape \(3,\)"),
        ({"points": points * np.nan, "set": ["p", "q"]}, "set 'p' holds NaN"),
    ):
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=message):
            read_sets(path)


def test_images_at_mixed_depths_are_rejected(tmp_path):
    for name in "ann/1/a.png", "ann/1/maps/a.png":
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (9, 9)).save(tmp_path / name)
    with pytest.raises(ValueError, match=r"different depths.*maps"):
        read_sets(tmp_path)


def test_features_use_the_shared_decoder():
    pixels = np.random.default_rng(0).integers(256, size=(40, 30), dtype=np.uint8)
    only_alpha = np.zeros((40, 30, 4), np.uint8)
    only_alpha[..., 3] = 255 - pixels
    rotated = Image.fromarray(np.rot90(pixels))
    rotated.getexif()[0x0112] = 6
    expected, *actual = image_features([pixels, 7000 + pixels.astype(np.uint16), only_alpha, rotated])
    assert np.all(np.linalg.norm(actual - expected, axis=1) < 0.05 * np.linalg.norm(expected))


def test_training_labels_are_normalized_and_exclude_the_unknown_marker(tmp_path):
    path, points = tmp_path / "sets.npz", np.ones((3, 1, 2))
    np.savez(path, points=points, label=["Zoe\u0308", "Zo\u00eb", "b"])
    assert len(set(read_sets(path).get_training_labels())) == 2
    np.savez(path, points=points, label=[-1, 1, 1])
    assert read_sets(path).get_training_labels() == ["-1", "1", "1"]
    np.savez(path, points=points, label=[-1, 1, 2])
    with pytest.raises(ValueError, match="usually means unknown"):
        read_sets(path).get_training_labels()
