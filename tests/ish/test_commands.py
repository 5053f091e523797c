import csv
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from ish_jax import CodeIndex, SetHasher, SetIndex, fit, index, search
from ish_jax.__main__ import COMMANDS
from ish_jax.cli.command import list_commands
from tests.ish.support import DIMENSION, create_blobs

FILES = ["--model=model.npz", "--index=index.npz"]


def write_csv(path, sets, labels, prefix):
    with open(path, "w", newline="") as file:
        rows = (
            [f"{prefix}{position:03}", labels[position], *point]
            for position, points in enumerate(sets)
            for point in points
        )
        csv.writer(file).writerows([["set", "label", *range(DIMENSION)], *rows])


@pytest.fixture
def indexed_workdir(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_csv("train.csv", *create_blobs(32, 0), prefix="")
    write_csv("queries.csv", *create_blobs(4, 1), prefix="=")
    fit.main(["train.csv", "--out=model.npz", "--bits=12"])
    index.main(["train.csv", *FILES])
    capsys.readouterr()


def test_search_command_matches_library(indexed_workdir, capsys):
    search.main(["queries.csv", *FILES, "--top=8", "--format=json"])
    records = json.loads(capsys.readouterr().out)
    expected = SetIndex.load("index.npz", SetHasher.load("model.npz")).search(create_blobs(4, 1)[0], 8)
    for label, (record, actual) in enumerate(zip(records, expected, strict=True)):
        assert record["query"] == f"={label:03}"
        assert [match["id"] for match in record["matches"]] == actual.ids
        assert {int(item) % 4 for item in actual.ids} == {label}

    search.main(["train.csv", *FILES, "--radius=0", "--format=csv"])
    assert capsys.readouterr().out.splitlines()[:2] == ["query,rank,id,distance", "000,1,000,0"]
    search.main(["queries.csv", *FILES, "--format=csv"])
    assert capsys.readouterr().out.startswith("query,rank,id,distance,similarity\n'=000,1,")
    search.main(["train.csv", *FILES, "--top=1", "--shortlist=0"])
    assert capsys.readouterr().out.splitlines()[1].split() == ["000", "1", "000", "0"]


def test_codes_only_approximate_index_is_searched(indexed_workdir, capsys):
    with pytest.raises(SystemExit, match="applies to a new index"):
        index.main(["queries.csv", *FILES, "--codes_only"])
    files = [FILES[0], "--index=small.npz"]
    index.main(["train.csv", *files, "--codes_only", "--approximate"])
    index.main(["queries.csv", *files])
    assert CodeIndex.load("small.npz").embeddings is None
    capsys.readouterr()
    search.main(["queries.csv", *files, "--format=json", "--top=3"])
    assert [
        {int(match["id"][-3:]) % 4 for match in record["matches"]} for record in json.loads(capsys.readouterr().out)
    ] == [{0}, {1}, {2}, {3}]


def test_index_command_adds_removes_and_replaces(indexed_workdir):
    index.main(["queries.csv", *FILES, "--remove", "007", "008"])
    index.main(["queries.csv", *FILES, "--replace"])
    stored = CodeIndex.load("index.npz")
    assert (len(stored), "007" in stored, "=003" in stored) == (34, False, True)


def test_command_errors_name_cause_and_leave_files_unchanged(indexed_workdir, tmp_path):
    SetHasher(12, seed=1).fit(*create_blobs(32, 0)).save("other.npz")
    np.savez("narrow.npz", points=np.ones((2, 3, 5)))
    np.savez("partial.npz", points=np.ones((2, 3, 5)), label=["a", ""])
    Image.new("L", (8, 8)).save("photo.png")
    before = [(tmp_path / name).read_bytes() for name in ("model.npz", "index.npz")]
    for command, arguments, message in (
        (fit, ["train.csv", "--out=model.npz"], "Pass --overwrite"),
        (fit, ["train.csv", "--out=train.csv", "--overwrite"], "would overwrite the input"),
        (index, ["train.csv", *FILES], "--prefix=NAME/ to keep both"),
        (fit, ["partial.npz", "--out=new.npz"], "Set '1' has no label"),
        (search, ["queries.csv", *FILES, "--picture=ranks.png"], "--picture needs images"),
        (index, ["train.csv", *FILES], "already has a set '000'"),
        (index, ["queries.csv", "missing.csv", *FILES], "missing.csv does not exist"),
        (index, [*FILES, "--remove", "000", "7"], "'7' is not in the index"),
        (index, ["queries.csv", "--model=model.npz", "--index=model.npz"], "is an ish_jax model"),
        (search, ["queries.csv", "--model=other.npz", "--index=index.npz"], "codes of another model"),
        (search, ["queries.csv", "--model=train.csv", "--index=index.npz"], "damaged or is not an .npz file"),
        (search, ["narrow.npz", *FILES], "narrow.npz: set 0 has 5 dimensions where 12"),
        (search, ["photo.png", *FILES], "fitted on feature vectors"),
    ):
        with pytest.raises(SystemExit, match=message):
            command.main(arguments)
    assert before == [(tmp_path / name).read_bytes() for name in ("model.npz", "index.npz")]


def test_image_query_matches_sets_of_its_label(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for label in "ann", "bob":
        face = rng.integers(200, size=(20, 16))
        for name in (f"faces/{label}/{track}/{frame}.png" for track in range(2) for frame in range(2)):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((face + rng.integers(50, size=face.shape)).astype(np.uint8)).save(name)
    fit.main(["faces", "--out=model.npz", "--features=dct"])
    index.main(["faces", *FILES])
    capsys.readouterr()
    search.main(["faces/bob/0/1.png", *FILES, "--top=2", "--format=json"])
    assert {match["id"] for match in json.loads(capsys.readouterr().out)[0]["matches"]} == {"bob/0", "bob/1"}


def test_command_modules_do_not_import_jax():
    program = "import sys, ish_jax.fit, ish_jax.index, ish_jax.search, ish_jax.evaluate, ish_jax.train"
    program += "; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"jax", "numpy", "faiss", "hos_jax"} & set(modules.split())


def test_equal_names_under_different_directories_get_distinct_ids(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name in (f"all/cam{camera}/000{track}/{frame}.png" for camera, track, frame in np.ndindex(4, 2, 2)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).save(name)
    fit.main(["all", "--out=model.npz", "--features=dct", "--bits=8", "--unseen-classes"])
    index.main(["all/cam0", "all/cam1", *FILES])
    index.main(["all/cam2", *FILES])
    index.main(["all/cam3", *FILES])
    index.main(["all/cam1", *FILES, "--replace"])
    prefixes = "cam0/", "", "cam3/", "cam1/"
    assert CodeIndex.load("index.npz").ids == [prefix + name for prefix in prefixes for name in ("0000", "0001")]
    assert str(tmp_path).encode() not in (tmp_path / "index.npz").read_bytes()
    capsys.readouterr()
    search.main(["all/cam0/0000/0.png", "all/cam1/0000/0.png", "all/cam1/0000/1.png", *FILES, "--format=json"])
    queries = [record["query"] for record in json.loads(capsys.readouterr().out)]
    assert queries == ["cam0/0000/0.png", "cam1/0000/0.png", "cam1/0000/1.png"]


def test_prefix_keeps_both_sets_and_files_are_private(indexed_workdir, tmp_path):
    index.main(["train.csv", *FILES, "--prefix=copy/"])
    assert {"000", "copy/000"} <= set(CodeIndex.load("index.npz").ids)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("model.npz", "index.npz")] == [0o600, 0o600]


def test_commands_restrict_tpu_runtime_to_local_host(indexed_workdir, monkeypatch):
    monkeypatch.delenv("TPU_PROCESS_BOUNDS")
    search.main(["queries.csv", *FILES])
    assert os.environ["TPU_PROCESS_BOUNDS"] == "1,1,1"


def test_package_lists_its_commands(capsys):
    list_commands("ish_jax", COMMANDS, [])
    assert re.findall(r"python -m ish_jax\.(\w+) +\w", capsys.readouterr().out) == [
        "fit",
        "index",
        "search",
        "evaluate",
        "train",
    ]
