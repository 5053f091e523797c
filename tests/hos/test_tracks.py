"""Training on tracks without identities: the manifest, linking, links.csv and whole runs."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import hos_jax
from benchmarks import unlabelled
from hos_jax import train
from hos_jax.config import DataConfig
from hos_jax.data import tracks
from hos_jax.data.dataset import open_dataset
from hos_jax.data.links import format_links
from hos_jax.data.sampler import Sampler
from hos_jax.data.tracks import Track, list_tracks
from hos_jax.scoring.evaluation import evaluate
from hos_jax.search.tracklets import RandomHyperplaneHasher
from hos_jax.training.checkpoints import Checkpoints
from hos_jax.training.linking import find_overlaps, link_tracks
from hos_jax.training.track_trainer import TrackTrainer
from ish_jax.io.errors import InputError
from ish_jax.io.files import resolve_path
from tests.hos.support import TINY, create_tiny_config, read_weights

SENSORS = (("a", False), ("b", False), ("c", True))


def draw_tracks(people_by_sensor, seed=0):
    """Returns tracks, their embeddings and their true people. Each sensor adds an offset larger than any person."""
    rng = np.random.default_rng(seed)
    centres, listed, embeddings = rng.normal(size=(100, 256)), [], []
    for sensor, people in zip(SENSORS, people_by_sensor, strict=False):
        offset = 3 * rng.normal(size=256)
        for person in people:
            listed.append(Track("", np.arange(4), "", sensor, "", np.nan, np.nan))
            embeddings.append(offset + centres[person] + 0.7 * rng.normal(size=(4, 256)))
    return listed, embeddings, np.concatenate(people_by_sensor)


def test_linking_joins_broken_tracks_and_leaves_people_of_one_camera_alone():
    false_link_rates = []
    for seed in range(5):
        listed, embeddings, people = draw_tracks([[*range(40), *range(10)], range(20, 60), range(50, 90)], seed)
        groups, scores = link_tracks(listed, embeddings)
        is_linked, is_same_person = groups[:, None] == groups, people[:, None] == people
        assert is_linked[is_same_person].all()
        np.testing.assert_array_equal(np.isnan(scores), is_linked.sum(1) == 1)
        false_link_rates.append((is_linked & ~is_same_person).any(1).mean())
    assert np.mean(false_link_rates) < 0.06  # 0.03 for each of two other sensors


def test_overlapping_tracks_are_never_linked_even_through_another_camera():
    listed, embeddings, _ = draw_tracks([[0, 0, *range(1, 30)], range(30)])
    assert len(set(link_tracks(listed, embeddings).groups[:2])) == 1
    listed[:2] = listed[0]._replace(start=0, stop=5), listed[1]._replace(start=5, stop=9)
    assert len(set(link_tracks(listed, embeddings).groups[:2])) == 2
    listed[1] = listed[1]._replace(video="another")
    assert not find_overlaps(listed).any()


def test_given_identities_override_appearance_and_attract_unlabelled_tracks():
    listed, embeddings, _ = draw_tracks([range(30), range(30)])
    for index, identity in {0: "anna", 30: "ben", 1: "carl", 32: "carl", 3: "dora"}.items():
        listed[index] = listed[index]._replace(identity=identity)
    groups = link_tracks(listed, embeddings).groups
    assert groups[0] != groups[30]
    assert groups[1] == groups[32]
    assert groups[3] == groups[33]


@pytest.mark.parametrize("people_by_sensor", [[[0], [1]], [[0, 1]], [[0, 1], [2, 3]], [[0, 1, 2], [3, 4], [5]]])
def test_a_few_unrelated_tracks_stay_apart(people_by_sensor):
    listed, embeddings, people = draw_tracks(people_by_sensor)
    assert len(set(link_tracks(listed, embeddings).groups)) == len(people)


MANIFEST = """path,identity,modality,camera,track,frame
a.png,,visible,1,1,0
b.png,007,visible,1,1,1
c.png,,visible,2,1,9
d.png,,visible,2,1,3
e.png,,infrared,3,1,0
f.png,7,infrared,3,,
"""


def open_manifest(directory, text=MANIFEST, links=None, **fields):
    (directory / "manifest.csv").write_text(text)
    if links is not None:
        (directory / "links.csv").write_text(links)
        fields["links"] = str(directory / "links.csv")
    return open_dataset(DataConfig("custom", str(directory / "manifest.csv"), **fields))


def test_manifest_tracks_are_separate_on_each_camera_and_inherit_an_identity(tmp_path):
    dataset = open_manifest(tmp_path)
    listed = list_tracks(dataset.table)
    assert [(track.identity, track.indices.tolist()) for track in listed] == [
        ("007", [0, 1]),
        ("", [3, 2]),
        ("", [4]),
        ("7", [5]),
    ]
    assert (listed[1].start, listed[1].stop) == (3, 9)
    assert dataset.protocols == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,modality,track\na,ir,1", "line 2: there is no column named identity.* track and a camera"),
        ("path,modality,track,camera\na,ir,-1,1", "line 2: .* track and a camera"),
        ("path,modality,track,camera,split\na,ir,1,1,test", "Track 1 of camera 1 has no identity, so its split must"),
        (MANIFEST.replace("a.png,,", "a.png,8,"), "Track 1 of camera 1 has two identities: 007 and 8"),
        (MANIFEST.replace("frame", "time").replace(",9", ",noon"), "c.png has the frame or time 'noon'"),
        (MANIFEST.replace(",9", ',"1,300"'), "line 4: frame is '1,300'"),
        (MANIFEST.replace(",9", ",1.000"), "line 4: frame is '1.000'"),
        (MANIFEST.replace(",,visible", ",NA,visible"), "line 2: the identity is 'NA', which marks a missing value"),
        (MANIFEST.replace(",2,1,", ",2,nan,"), "line 4: the track is 'nan'"),
    ],
)
def test_invalid_manifest_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        list_tracks(open_manifest(tmp_path, text).table)


def test_too_many_tracks_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tracks, "MAX_TRACKS", 3)
    with pytest.raises(InputError, match="4 tracks; linking is limited to 3"):
        open_manifest(tmp_path)


def test_links_file_sets_identities_after_a_spreadsheet_reformats_it(tmp_path):
    text = MANIFEST.replace("f.png,7,", "f.png,=ben,")
    dataset = open_manifest(tmp_path, text)
    listed = list_tracks(dataset.table)
    links = format_links(dataset.table, dataset.root, listed, np.array([0, 0, 1, 2]), np.full(4, np.nan))
    assert ",'=ben," in links
    saved = "\ufeff" + links.replace(",007,", ",7,").replace(",", ";").replace("\n", "\r\n")
    identities = open_manifest(tmp_path, text, saved).table.identity.tolist()
    assert identities == ["007"] * 4 + [listed[2].key, "=ben"]

    table = open_manifest(tmp_path, text, f"key,identity\n{listed[2].key},-1").table
    assert table.split[4] == "unused"
    assert f"{listed[2].key},-1," in format_links(table, dataset.root, list_tracks(table), np.arange(3), np.zeros(3))


def test_invalid_links_file_names_the_cause(tmp_path):
    keys = [track.key for track in list_tracks(open_manifest(tmp_path).table)]
    for links, message in {
        f"{keys[1]},NA\n{keys[2]},NA": "line 2: the identity is 'NA'",
        "track-0,anna": "line 2: the dataset has no training track",
        f"{keys[1]},anna\n{keys[1]},ben": "line 3: .* listed earlier",
        f"{keys[0]},anna\n{keys[3]},anna": "contradicts the manifest",
    }.items():
        with pytest.raises(InputError, match=message):
            open_manifest(tmp_path, links=f"key,identity\n{links}")


def test_sampler_pairs_linked_tracks_and_repeats_the_modality_of_others(tmp_path):
    table = open_manifest(tmp_path).table
    sampler = Sampler(table, 4, 8, 0)
    sampler.set_links(np.array([0, 0, 2, 3]))  # "007" and "7"
    batch = sampler.sample_pairs(sampler.labels.repeat(64), np.random.default_rng(0))
    pairs = set(zip(batch.visible.tolist(), batch.infrared.tolist(), strict=True))
    assert pairs == {(0, 5), (1, 5), (2, 2), (2, 3), (3, 2), (3, 3), (4, 4)}
    assert set(sampler(0).labels) <= {0, 2, 3}


@pytest.fixture(scope="module")
def manifest(unseen_dataset, tmp_path_factory):
    """Tracks of 16 people without their identities, and 4 test people."""
    directory, lines = tmp_path_factory.mktemp("tracks"), ["path,identity,modality,camera,track,split"]
    test_identities = sorted(path.name for path in (unseen_dataset / "visible").iterdir())[:4]
    for path in sorted(unseen_dataset.glob("*/*/*.jpg")):
        modality, identity = path.parts[-3:-1]
        split = "test" if identity in test_identities else "train"
        lines.append(f"{path},{identity},{modality},{modality},{identity},{split}")
    (directory / "labelled.csv").write_text("\n".join(lines))
    unlabelled.main([str(directory / "labelled.csv"), f"--out={directory / 'unlabelled'}"])
    return directory / "unlabelled/labelled.csv"


def create_config(manifest, **fields):
    return create_tiny_config(manifest, "strong", data__layout="custom", augment__adaptive=False, **fields)


def test_run_resumes_bit_for_bit_and_takes_its_links_back(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr("hos_jax.training.linking._FALSE_LINK_RATE", 4)  # so that a random network links some tracks
    results = hos_jax.fit(create_config(manifest), tmp_path / "whole")
    assert results["searches"][0]["identities"] == 4
    for max_steps in (3, 7):  # at the start of a round, and inside one
        hos_jax.fit(create_config(manifest, max_steps=max_steps), tmp_path / "parts")
    (tmp_path / "parts/links.csv").write_text("edited")
    assert hos_jax.fit(create_config(manifest), tmp_path / "parts")["resumed_from_step"] == 7
    np.testing.assert_array_equal(read_weights(tmp_path / "parts"), read_weights(tmp_path / "whole"))
    assert (tmp_path / "parts/links-before-step-12.csv").read_text() == "edited"
    assert (tmp_path / "parts/links.csv").read_text() == (tmp_path / "whole/links.csv").read_text()

    rows = list(csv.DictReader((tmp_path / "whole/links.csv").read_text().splitlines()))
    assert len(rows) == 32
    assert sum(row["identity"].startswith("person-") for row in rows) >= 8
    assert all((manifest.parent / row["example"]).exists() for row in rows)
    corrected = tmp_path / "corrected.csv"
    corrected.write_text("key,identity\n" + "".join(f"{row['key']},{row['example'].split('/')[-2]}\n" for row in rows))
    config = create_config(manifest, data__links=str(corrected))
    assert len(open_dataset(config.data).table.get_paired_identities("train")) == 16
    with pytest.raises(InputError, match="the training images differ"):
        hos_jax.fit(config, tmp_path / "whole")


def test_command_trains_without_any_identity_and_reports_no_score(manifest, tmp_path, capsys):
    rows = [row for row in csv.DictReader(manifest.read_text().splitlines()) if row["split"] == "train"]
    lines = [f"{manifest.parent / row['path']},{row['modality']},{row['camera']},{row['track']}\n" for row in rows]
    (tmp_path / "tracks.csv").write_text("path,modality,camera,track\n" + "".join(lines))
    data = ["--config.data.layout=custom", f"--config.data.root={tmp_path / 'tracks.csv'}"]
    train.main([f"--config={TINY}:strong", *data, "--noconfig.augment.adaptive", f"--workdir={tmp_path / 'run'}"])
    assert "no test split" in capsys.readouterr().out
    assert "mAP" not in json.loads((tmp_path / "run/results.json").read_text())
    model = hos_jax.load(tmp_path / "run")
    assert np.isfinite(model.embed(manifest.parent / rows[0]["path"], "visible")).all()
    assert isinstance(hos_jax.TrackletGallery(model).hasher, RandomHyperplaneHasher)
    with pytest.raises(InputError, match="Name labelled people"):
        hos_jax.TrackletGallery(model, data=tmp_path / "tracks.csv")
    with pytest.raises(InputError, match="Scoring needs identities with the split test"):
        evaluate(model, model.stored.config.data)


def test_stored_run_on_tracks_gives_its_embeddings_and_restores_its_links(manifest, tmp_path):
    workdir = resolve_path(shutil.copytree(Path(__file__).parent / "stored/format3", tmp_path / "run"))
    images = np.random.RandomState(0).randint(0, 256, (3, 56, 56, 3)).astype(np.uint8)
    embeddings = hos_jax.load(workdir).embed(images, "infrared")
    np.testing.assert_allclose(embeddings, np.load(workdir / "embeddings.npy"), atol=1e-4)

    config = hos_jax.load_config(str(workdir / "config.json"), [f"--config.data.root={manifest}"])
    dataset = open_dataset(config.data)
    trainer = TrackTrainer(config, dataset, workdir)
    step, state = Checkpoints(workdir / "checkpoints").restore(trainer.get_abstract_state)
    expected_links = (workdir / "links.csv").read_text()
    trainer.write_outputs(step, state)
    # The last column holds the paths of this test's images.
    actual, expected = (
        re.sub(",[^,]*\n", "\n", text) for text in ((workdir / "links.csv").read_text(), expected_links)
    )
    assert actual == expected
