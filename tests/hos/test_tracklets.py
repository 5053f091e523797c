"""Indexing and searching tracklets."""

import contextlib
import io
import json
import shutil
import sqlite3
import sys

import numpy as np
import pytest

import hos_jax
from hos_jax import InputError
from hos_jax.search import __main__ as search
from hos_jax.search.items import list_items
from tests.hos.support import start_process


@pytest.fixture(scope="module")
def index(model, unseen_dataset, tmp_path_factory):
    file = tmp_path_factory.mktemp("tracklets") / "index"
    with hos_jax.TrackletGallery(model, file, bits=60) as gallery:
        assert gallery.add(unseen_dataset / "infrared") == (20, 0, [])
    return file


def embed_tracklets(model, dataset, modality):
    return model.embed(sorted((dataset / modality).glob("*/*.jpg")), modality).reshape(20, 3, -1)


def get_identity_indices(result):
    return [int(match.identity) - 1000 for match in result.matches]


def test_codes_rank_by_hamming_distance_and_shortlist_by_similarity(model, unseen_dataset, index):
    gallery = hos_jax.TrackletGallery(model, index)
    sets = [embed_tracklets(model, unseen_dataset, modality) for modality in ("visible", "infrared")]
    queries, targets = gallery.hasher.encode(sets[0], "query"), gallery.hasher.encode(sets[1], "database")
    distances = (queries[:, None] != targets).sum(-1)
    means = [frames.sum(1) / np.linalg.norm(frames.sum(1), axis=1, keepdims=True) for frames in sets]
    by_codes, shortlisted, default = (
        gallery.search(unseen_dataset / "visible", top=3, shortlist=shortlist) for shortlist in (0, 6, None)
    )
    for row, similarities in enumerate(means[0] @ means[1].T):
        order = np.argsort(distances[row], kind="stable")
        assert get_identity_indices(by_codes[row]) == order[:3].tolist()
        assert [match.distance for match in by_codes[row].matches] == distances[row, order[:3]].tolist()
        for result, candidates in ((shortlisted[row], order[:6]), (default[row], order)):
            actual = [match.similarity for match in result.matches]
            np.testing.assert_allclose(actual, np.sort(similarities[candidates])[:-4:-1], atol=3e-4)


def test_single_image_and_named_frames_can_query(model, unseen_dataset, index):
    gallery, frames = hos_jax.TrackletGallery(model, index), sorted((unseen_dataset / "infrared/1003").iterdir())
    (single,) = gallery.search(frames[0], top=20)
    assert sorted(get_identity_indices(single)) == list(range(20))
    (named,) = gallery.search({"live": frames}, threshold=0.9995)
    assert (named.query, get_identity_indices(named)[0], named.matches[0].distance) == ("live", 3, 0)
    assert hos_jax.ranked_picture([single, named]).width > 20 * 80


def test_command_separates_manifest_tracks_by_camera(run, unseen_dataset, tmp_path, capsys):
    rows = [
        f"{unseen_dataset}/infrared/{identity}/{frame}.jpg;{camera};{track}"
        for frame in range(3)
        for identity, camera, track in ((1000, "gate", "01"), (1001, "yard", "01"), (1002, "yard", "1"))
    ]
    (manifest := tmp_path / "tracks.csv").write_text("\r\n".join(["Path;Camera;Track", *rows]), "utf-8-sig")
    arguments = [f"--model={run}", "--tracklets", f"--index={tmp_path}/index"]
    search.main([*arguments, f"--gallery={manifest}", "--bits=60", "--codes_only"])
    search.main([*arguments, f"--query={unseen_dataset}/infrared/1001", "--format=json"])
    matches = json.loads(capsys.readouterr().out)[0]["matches"]
    assert {match["name"].removeprefix(f"{manifest}#") for match in matches} == {"gate/01", "yard/01", "yard/1"}
    assert {"name": f"{manifest}#yard/01", "modality": "infrared", "similarity": None, "distance": 0} in matches
    for flag, cause in [("--shortlist=5", "only codes"), ("--threshold=0.5", "re-rank"), ("--bits=64", "has bits=60")]:
        with pytest.raises(InputError, match=cause):
            search.main([*arguments, f"--query={manifest}", flag])
    gallery = hos_jax.TrackletGallery(hos_jax.load(run), tmp_path / "index")
    assert gallery.remove(unseen_dataset / "infrared/1002") == 1
    search.main([*arguments, f"--remove={manifest}"])
    assert len(gallery) == 0


@pytest.mark.parametrize(
    ("header", "cells", "expected_frame_counts"),
    [
        ("video,track", ["a.mp4,1", "b.mp4,1", "a.mp4,1"], [2, 1]),
        ("track", ["-1", "-1.0", "-1", "7", "7"], [1, 1, 1, 2]),
        ("identity,track", ["-1,1", "-1,2", "-1,1"], [2, 1]),
        ("camera,track", ["Zo\u00eb,Zoe\u0308", "Zoe\u0308,Zo\u00eb"], [2]),
        ("modality,track", ["ir,1", "thermal,1", "rgb,1"], [2, 1]),
        ("track,x,y,w,h", ["1,0,0,8,8", "2,8,0,8,8", "1,2,0,8,8"], [2, 1]),
    ],
)
def test_manifest_rows_are_grouped_into_tracklets(tmp_path, header, cells, expected_frame_counts):
    rows = [f"{0 if 'x,y' in header else number}.jpg,{row}" for number, row in enumerate(cells)]
    (tmp_path / "tracks.csv").write_text("\n".join([f"path,{header}", *rows]), "utf-8")
    items, _ = list_items(tmp_path / "tracks.csv", None, tracklets=True)
    assert [len(item.frames) for item in items] == expected_frame_counts
    assert len({item.name for item in items}) == len(items)


def test_manifest_with_missing_track_value_is_refused(tmp_path):
    (tmp_path / "tracks.csv").write_text("path,track\n0.jpg,1\n1.jpg,NaN\n2.jpg,NaN")
    with pytest.raises(InputError, match="line 3: the track is 'NaN'"):
        list_items(tmp_path / "tracks.csv", None, tracklets=True)


def test_add_reports_unreadable_frame_every_time(model, unseen_dataset, tmp_path):
    directory = shutil.copytree(unseen_dataset / "infrared/1000", tmp_path / "infrared")
    (directory / "0.jpg").write_bytes(b"not an image")
    gallery = hos_jax.TrackletGallery(model, bits=60)
    assert [len(gallery.add(directory).unreadable) for _ in range(2)] == [1, 1]
    assert len(gallery) == 1


def test_codes_can_be_learned_from_other_labelled_data(model, unseen_dataset, index):
    default, other = hos_jax.TrackletGallery(model, index), hos_jax.TrackletGallery(model, bits=60, data=unseen_dataset)
    assert default.hasher.fingerprint != other.hasher.fingerprint


def test_index_and_cache_hold_no_training_embedding(model, people, tmp_path, monkeypatch):
    monkeypatch.setenv("HOS_JAX_CACHE", str(tmp_path))
    (tmp_path / "hashers").mkdir()
    (tmp_path / "hashers/0123456789abcdef-256-True.npz").write_bytes(b"cached by an earlier release")
    hos_jax.TrackletGallery(model, tmp_path / "index", bits=60)
    (cached,) = (tmp_path / "hashers").iterdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "index")) as database:
        (content,) = database.execute("SELECT value FROM settings WHERE name = 'hasher'").fetchone()
    assert content == cached.read_bytes()
    arrays = dict(np.load(io.BytesIO(content)))
    images = {name: sorted((people / name).glob("*/*.jpg")) for name in ("Visible", "Thermal")}
    embeddings = np.concatenate([model.embed(paths, name) for name, paths in images.items()]) - arrays["input_centre"]
    matrices = [matrix for array in arrays.values() for matrix in (array, array.T)]
    rows = np.concatenate([matrix for matrix in matrices if matrix.shape[1:] == (model.dimension,)])
    cosines = embeddings @ rows.T / np.outer(np.linalg.norm(embeddings, axis=1), np.linalg.norm(rows, axis=1))
    assert np.abs(cosines).max() < 0.99


def test_search_works_from_export_alone(model, unseen_dataset, index, tmp_path, monkeypatch):
    hos_jax.export_model(model, tmp_path / "export")
    monkeypatch.setenv("HOS_JAX_CACHE", str(tmp_path / "empty"))
    exported = hos_jax.load(tmp_path / "export")
    hos_jax.TrackletGallery(exported, tmp_path / "index").add(unseen_dataset / "infrared")
    actual, expected = (
        hos_jax.TrackletGallery(exported, file).search(unseen_dataset / "infrared")
        for file in (tmp_path / "index", index)
    )
    assert list(map(get_identity_indices, actual)) == list(map(get_identity_indices, expected))
    assert {result.matches[0].distance for result in actual} == {0}
    assert min(result.matches[-1].distance for result in actual) > 0


def test_search_works_with_64_bit_jax(model, run, unseen_dataset, index):
    query = unseen_dataset / "infrared/1004"
    arguments = [f"--model={run}", f"--query={query}", f"--gallery={query}", "--tracklets", f"--data={unseen_dataset}"]
    with start_process([sys.executable, "-m", "hos_jax.search", *arguments], JAX_ENABLE_X64="1") as process:
        output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    assert output.split()[-3:] == ["infrared", "1.000", "0"]
