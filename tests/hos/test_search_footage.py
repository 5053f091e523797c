"""Searching the manifest of hos_jax.crop."""

import csv
import io
import json

import pytest
from PIL import Image

import hos_jax
from hos_jax import InputError
from hos_jax.search import __main__ as search
from hos_jax.search.items import list_items
from hos_jax.search.sightings import Sighting

HEADER = "path,track,camera,modality,video,frame,time,frame_left,frame_top,frame_width,frame_height"


@pytest.fixture
def manifest(unseen_dataset, tmp_path):
    """Three tracks of three crops in each modality, listed frame by frame."""
    rows = [
        f"{unseen_dataset}/{modality}/{1000 + track}/{crop}.jpg,{modality}_{track},yard,{modality},{modality}.mp4,"
        f"{10 * crop},{track + crop / 2},{100 * track + crop},5,20,40"
        for crop in range(3)
        for modality in ("visible", "infrared")
        for track in range(3)
    ]
    (tmp_path / "manifest.csv").write_text("\n".join([HEADER, *rows]))
    return tmp_path / "manifest.csv"


@pytest.fixture
def run_search(run, capsys):
    def run_command(*arguments):
        search.main([f"--model={run}", *arguments])
        return capsys.readouterr().out

    return run_command


def test_modality_flags_select_tracks_of_one_manifest(run_search, manifest, tmp_path):
    arguments = [f"--query={manifest}", "--query_modality=visible", f"--gallery={manifest}", "--gallery_modality=ir"]
    records = json.loads(run_search(*arguments, "--format=json", f"--picture={tmp_path}/ranks.png"))
    assert [record["sighting"]["track"] for record in records] == ["visible_0", "visible_1", "visible_2"]
    sightings = sorted(tuple(match[name] for name in Sighting._fields) for match in records[0]["matches"])
    assert sightings == [
        (f"infrared_{n}", "infrared.mp4", 10, n + 0.5, n, n + 1, 100 * n + 1, 5, 20, 40) for n in range(3)
    ]
    assert Image.open(tmp_path / "ranks.png").height > 3 * 160

    rows = list(csv.DictReader(io.StringIO(run_search(*arguments, "--format=csv"))))
    assert [row["track"] for row in rows] == [match["track"] for record in records for match in record["matches"]]
    cells = [line.split() for line in run_search(*arguments).splitlines()]
    row = next(row for row in cells if (row[0], row[2]) == ("visible_0", "infrared_2"))
    assert row[5:] == ["infrared.mp4", "2.500", "2.0-3.0", "10", "201,5,20,40"]


def test_track_does_not_match_itself(run_search, manifest):
    for record in json.loads(run_search(f"--query={manifest}", f"--gallery={manifest}", "--format=json")):
        names = {match["name"] for match in record["matches"]}
        assert len(names) == 5
        assert record["query"] not in names


def test_index_implies_tracks_and_query_directory_stays_images(run_search, manifest, unseen_dataset, tmp_path):
    run_search(f"--gallery={manifest}", f"--index={tmp_path}/index")
    arguments = [f"--query={unseen_dataset}/visible/1005", f"--index={tmp_path}/index", "--format=json"]
    assert [len(record["matches"]) for record in json.loads(run_search(*arguments))] == [6] * 3
    assert len(json.loads(run_search(*arguments, "--tracklets"))) == 1
    with pytest.raises(InputError, match="holds tracklets, not images"):
        run_search(f"--gallery={unseen_dataset}/visible", f"--index={tmp_path}/index")


def test_add_refreshes_entry_whose_sighting_was_edited(model, manifest, unseen_dataset):
    gallery = hos_jax.Gallery(model)
    gallery.add(manifest, "infrared")
    manifest.write_text(manifest.read_text().replace("infrared.mp4,10,1.5", "infrared.mp4,10,"))
    assert gallery.add(manifest, "infrared") == (1, 8, [])
    (result,) = gallery.search(Image.open(unseen_dataset / "infrared/1001/1.jpg"), "infrared", top=1)
    assert result.matches[0].sighting == ("infrared_1", "infrared.mp4", 10, None, None, None, 101, 5, 20, 40)


def test_add_replaces_merged_tracks_and_keeps_deleted_rows(model, manifest):
    gallery = hos_jax.TrackletGallery(model)
    gallery.add(manifest)
    lines = manifest.read_text().replace("infrared_1", "infrared_0").replace("visible_1", "renamed").splitlines()
    manifest.write_text("\n".join(line for line in lines if "visible_2" not in line))
    assert gallery.add(manifest) == (2, 2, [])
    (result,) = gallery.search(Image.new("L", (8, 8)), "visible")
    actual = sorted(match.sighting.track for match in result.matches)
    assert actual == ["infrared_0", "infrared_2", "renamed", "visible_0", "visible_2"]


def test_mark_people_does_not_take_track_directories_for_identities(model, manifest, unseen_dataset):
    manifest.write_text(manifest.read_text().replace("infrared_0", "1000"))
    gallery = hos_jax.TrackletGallery(model)
    gallery.add(manifest)
    with pytest.raises(InputError, match="needs an identity column"):
        hos_jax.ranked_picture(gallery.search(unseen_dataset / "visible/1000"), mark_people=True)


def test_spreadsheet_forms_give_same_sightings(manifest):
    expected = list_items(manifest, None, tracklets=True).items
    manifest.write_text(manifest.read_text().replace("frame_", "Frame "))
    manifest.write_text(manifest.read_text().replace(",", ";").replace(".5;", ",5;").replace(";40", ";40.0"))
    assert list_items(manifest, None, tracklets=True).items == expected


@pytest.mark.parametrize(
    ("cells", "cause"),
    [("x,0.5", "frame is 'x'"), (",0.5", "frame is ''"), ("1.300,0.5", "frame is '1.300'"), ("10,nan", "time is")],
)
def test_invalid_sighting_is_refused(manifest, cells, cause):
    manifest.write_text(manifest.read_text().replace("10,0.5", cells))
    with pytest.raises(InputError, match=f"line 8: {cause}"):
        list_items(manifest, None, tracklets=True)


def test_manifest_without_requested_modality_is_refused(manifest):
    manifest.write_text(manifest.read_text().replace(",visible,", ",infrared,"))
    with pytest.raises(InputError, match="says that it is not visible"):
        list_items(manifest, "visible", tracklets=False)
