"""Index and calibration files: stored formats, permissions and damage. Never regenerate the files in stored/."""

import contextlib
import hashlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hos_jax
from hos_jax import InputError
from hos_jax.search.thresholds import read_calibration
from tests.hos.support import perturb_weights

STORED = Path(__file__).parent / "stored"
IMAGES = np.random.RandomState(0).randint(0, 256, (6, 64, 32, 3)).astype(np.uint8)
GALLERY_CLASSES = {"images": hos_jax.Gallery, "tracklets": hos_jax.TrackletGallery}


@pytest.fixture(scope="module")
def stored_model():
    return hos_jax.load(STORED / "format1", "float32")


def copy_stored_files(version, directory):
    """Returns the model, loaded from `directory`, beside copies of the indexes and calibration of this format."""
    shutil.copytree(STORED / f"search{version}", directory, dirs_exist_ok=True)
    shutil.copy(STORED / "format1/model.safetensors", directory)
    return hos_jax.load(directory, "float32")


def execute_sql(file, statement, *parameters):
    with contextlib.closing(sqlite3.connect(file, autocommit=True)) as database:
        database.execute(statement, parameters)


def link_format_1_entry(index, entry_id, name, frames):
    """Makes an entry refer to files as format 1 did."""
    states = [(str(frame), frame.stat().st_size, frame.stat().st_mtime_ns) for frame in frames]
    signature, thumbnail = hashlib.sha256(repr(states).encode()).digest()[:8], frames[len(frames) // 2]
    statement = "UPDATE items SET name = ?, stamp = ?, cover = ? WHERE id = ?"
    execute_sql(index, statement, os.fsencode(name), signature, os.fsencode(thumbnail), entry_id)


def save_image(file, number):
    file.parent.mkdir(exist_ok=True)
    Image.fromarray(IMAGES[number]).save(file)
    return file


def test_format_1_files_give_same_results_before_and_after_upgrade(tmp_path, caplog):
    model = copy_stored_files(1, tmp_path)
    for is_upgraded in (False, True):
        with hos_jax.Gallery(model, tmp_path / "images.index") as images:
            (result,) = images.search(IMAGES[2], "infrared")
            assert [match.name for match in result.matches] == [f"image {number}" for number in (2, 1, 4, 5, 3, 0)]
            assert result.thresholds["infrared"].similarity == pytest.approx(0.992267, abs=1e-6)
        with hos_jax.TrackletGallery(model, tmp_path / "tracklets.index") as tracklets:
            (result,) = tracklets.search({"query": list(IMAGES[2:4])}, "infrared")
            expected = [("track 1", 0), ("track 0", 8), ("track 2", 5)]
            assert [(match.name, match.distance) for match in result.matches] == expected
        for item_type, gallery_class in GALLERY_CLASSES.items():
            file = tmp_path / f"{item_type}.index"
            assert (file.read_bytes() != (STORED / "search1" / file.name).read_bytes()) == is_upgraded
            file.chmod(0o600 if is_upgraded else 0o644)
            with gallery_class(model, file) as gallery:
                gallery.add({"new": IMAGES[0]}, "visible")
                assert gallery.remove("new") == 1
            assert file.stat().st_mode & 0o777 == 0o600
    assert "up to 60% of absent people get a match" in caplog.text
    assert "holds embeddings of training images" in caplog.text


def test_format_1_entries_are_checked_and_refreshed(tmp_path):
    model, index = copy_stored_files(1, tmp_path), tmp_path / "images.index"
    files = [save_image(tmp_path / f"night/{number}.png", number) for number in (0, 1)]
    link_format_1_entry(index, 1, files[0], files[:1])
    link_format_1_entry(index, 6, files[1], files[1:])  # stale: the entry has the embedding of another image
    os.utime(save_image(files[0], 3), (0, 0))
    with hos_jax.Gallery(model, index) as gallery:
        assert len(gallery.search(IMAGES[1], "infrared", threshold=None)[0].matches) == 5
        assert gallery.changed == [str(files[0])]
        with pytest.raises(InputError, match="not stated"):
            gallery.add(tmp_path / "night")
        assert [gallery.add(tmp_path / "night", "infrared") for _ in range(2)] == [(2, 0, []), (0, 2, [])]
        (result,) = gallery.search(IMAGES[1], "infrared", top=2)
        assert ({match.name for match in result.matches}, len(gallery)) == ({"image 1", str(files[1])}, 6)


def test_manifest_replaces_format_1_entries_that_ignored_its_boxes_and_videos(tmp_path):
    model, manifest = copy_stored_files(1, tmp_path), tmp_path / "list.csv"
    files = [save_image(tmp_path / f"infrared/{number}.png", number) for number in (0, 1)]
    manifest.write_text(f"path,track,video,x,y,w,h\n{files[0]},1,a,0,0,8,8\n{files[1]},1,b,0,0,8,8")
    for item_type, name in (("images", files[1]), ("tracklets", f"{manifest}#1")):
        link_format_1_entry(tmp_path / f"{item_type}.index", 1, name, files[1:])
        with GALLERY_CLASSES[item_type](model, tmp_path / f"{item_type}.index") as gallery:
            entry_count = len(gallery)
            assert gallery.add(manifest).added == 2
            assert len(gallery) == entry_count - 1 + 2
            assert gallery.remove(manifest) == 2


def test_remove_tells_format_1_tracks_from_directories(tmp_path):
    model, index = copy_stored_files(1, tmp_path), tmp_path / "tracklets.index"
    frames = [save_image(tmp_path / f"{name}/0.png", 0) for name in ("frames", "a.csv#2", "cam#2")]
    for entry_id, name in enumerate(("a.csv#yard/1", "a.csv#2", "cam#2"), 1):
        link_format_1_entry(index, entry_id, tmp_path / name, [frames[entry_id - 1]])
    with hos_jax.TrackletGallery(model, index) as gallery:
        assert len(gallery.search(IMAGES[0], "infrared")[0].matches) == 3
        with pytest.raises(InputError, match=r"nothing from '[^']*cam'\. Removed 1 tracklets"):
            gallery.remove([tmp_path / "a.csv", tmp_path / "cam"])


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_format_2_files_give_stored_results(tmp_path, is_upgraded):
    model = copy_stored_files(2, tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    for name, (matches, threshold) in expected.items():
        with GALLERY_CLASSES[name.partition("_")[0]](model, tmp_path / f"{name}.index") as gallery:
            if is_upgraded:
                gallery.add({"new": IMAGES[0]}, "visible")
                assert gallery.remove("new") == 1
            (result,) = gallery.search(IMAGES[2], "infrared", threshold=None)
            assert [[match.name, match.distance] for match in result.matches] == matches
            assert gallery.search(IMAGES[2], "infrared")[0].thresholds["infrared"] == pytest.approx(threshold)
    assert len(expected) == 3


def test_format_3_index_gives_stored_sightings_and_detects_their_damage(tmp_path):
    model, file = copy_stored_files(3, tmp_path), tmp_path / "tracklets.index"
    with hos_jax.TrackletGallery(model, file) as gallery:
        (result,) = gallery.search({"query": list(IMAGES[3:])}, "infrared")
    assert [match.sighting for match in result.matches] == [
        ("1", "yard.mp4", 4, 2.0, 1.5, 2.5, 4, 5, 32, 64),
        ("0", "yard.mp4", 1, 0.5, 0.0, 1.0, 1, 5, 32, 64),
    ]
    execute_sql(file, "UPDATE items SET sighting = CAST(replace(sighting, '2.0', '3.0') AS BLOB)")
    with hos_jax.TrackletGallery(model, file) as gallery, pytest.raises(InputError, match="wrong checksum"):
        gallery.search(IMAGES[3], "infrared")


def test_index_is_private_and_refuses_other_models_and_files(model, run, unseen_dataset, tmp_path):
    index = tmp_path / "index"
    hos_jax.Gallery(model, index).add(unseen_dataset / "visible/1000")
    content = index.read_bytes()
    assert index.stat().st_mode & 0o777 == 0o600
    with pytest.raises(InputError, match="embeddings of another model"):
        hos_jax.Gallery(perturb_weights(model), index)
    with pytest.raises(InputError, match="created with flip=True; got flip=False"):
        hos_jax.Gallery(model, index, flip=False)
    with pytest.raises(InputError, match="holds images, not tracklets"):
        hos_jax.TrackletGallery(model, index)
    assert index.read_bytes() == content

    (tmp_path / "truncated").write_bytes(content[:5000])
    execute_sql(tmp_path / "other", "CREATE TABLE notes (text)")
    for file in (run / "results.json", tmp_path / "truncated", tmp_path / "other"):
        content = file.read_bytes()
        with pytest.raises(InputError, match="not an index of hos_jax"):
            hos_jax.Gallery(model, file)
        assert file.read_bytes() == content
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(InputError, match="not a regular file"):
        hos_jax.Gallery(model, tmp_path / "fifo")
    execute_sql(index, "PRAGMA user_version = 4")
    with pytest.raises(InputError, match="format 4, which needs a newer release"):
        hos_jax.Gallery(model, index)


def iterate_damaged_copies(content, count):
    """Yields copies in which 1, 8 or 512 consecutive bytes, starting at a nonzero one, are random or zero."""
    rng, offsets = np.random.default_rng(0), np.flatnonzero(np.frombuffer(content, np.uint8))
    for trial in range(count):
        offset = rng.choice(offsets)
        length = min((1, 8, 512)[trial % 3], len(content) - offset)
        yield content[:offset] + (rng.bytes(length) if trial % 4 else bytes(length)) + content[offset + length :]


def read_index(gallery_class, model, file):
    with gallery_class(model, file) as gallery:
        results = [len(gallery), gallery.search(IMAGES[2], "infrared", top=200, threshold=None)[0].matches]
        gallery.add({"new": IMAGES[0]}, "visible")
        return [*results, gallery.remove("new"), len(gallery)]


@pytest.mark.parametrize("item_type", GALLERY_CLASSES)
def test_randomly_damaged_index_gives_same_results_or_input_error(model, unseen_dataset, tmp_path, item_type):
    gallery_class, file = GALLERY_CLASSES[item_type], tmp_path / "index"
    with gallery_class(model, file, **({"bits": 16} if item_type == "tracklets" else {})) as gallery:
        gallery.add(unseen_dataset)
    content, expected, error_count = file.read_bytes(), read_index(gallery_class, model, file), 0
    for damaged in iterate_damaged_copies(content, 150):
        file.write_bytes(damaged)
        try:
            assert read_index(gallery_class, model, file) == expected
        except InputError:
            error_count += 1
    assert error_count > 75


@pytest.mark.parametrize("item_type", GALLERY_CLASSES)
def test_randomly_damaged_format_1_index_raises_only_input_error(stored_model, tmp_path, item_type):
    error_count = 0
    for damaged in iterate_damaged_copies((STORED / f"search1/{item_type}.index").read_bytes(), 100):
        (tmp_path / "index").write_bytes(damaged)
        try:
            read_index(GALLERY_CLASSES[item_type], stored_model, tmp_path / "index")
        except InputError:
            error_count += 1
    assert error_count > 50


def test_randomly_damaged_format_3_index_gives_same_sightings_or_input_error(stored_model, tmp_path):
    content, file, error_count = (STORED / "search3/tracklets.index").read_bytes(), tmp_path / "index", 0
    file.write_bytes(content)
    expected = read_index(hos_jax.TrackletGallery, stored_model, file)
    for damaged in iterate_damaged_copies(content, 150):
        file.write_bytes(damaged)
        try:
            assert read_index(hos_jax.TrackletGallery, stored_model, file) == expected
        except InputError:
            error_count += 1
    assert error_count > 75


def test_randomly_damaged_calibration_gives_same_content_or_input_error(tmp_path):
    model, file = copy_stored_files(2, tmp_path), tmp_path / "calibration.json"
    content, expected = file.read_bytes(), read_calibration(model)
    for damaged in iterate_damaged_copies(content, 200):
        file.write_bytes(damaged)
        with contextlib.suppress(InputError):
            assert read_calibration(model) == expected
    for damaged in (b"[" * 100_000, b"[]", content.replace(b'"tail_similarity": 0.9', b'"tail_similarity": 0.8')):
        file.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            read_calibration(model)
