import csv
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

import hos_jax
from hos_jax import InputError, check, prepare
from hos_jax.config import DataConfig
from hos_jax.data.cache import ImageCache
from hos_jax.data.dataset import detect_layout, open_dataset
from hos_jax.data.layouts import benchmarks, prepared
from tests.damage import damage_bytes
from tests.hos.reference.seeded import FOLDER
from tests.hos.support import TINY, create_tiny_config, read_weights


def summarize_table(dataset):
    table = dataset.table
    paths = [path.removeprefix(dataset.root) for path in table.path]
    return [paths, *(column.tolist() for column in (table.identity, table.camera, table.infrared, table.split))]


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \n\n").replace(".jpg ", ".jpg\t"),
        lambda text: text.replace("/", "\\").rstrip(),
    ],
)
def test_index_file_variants_give_the_same_table(people, tmp_path, transform):
    root = shutil.copytree(people, tmp_path / "copy")
    for file in (root / "idx").iterdir():
        file.write_bytes(transform(file.read_text()).encode())
    assert summarize_table(open_dataset(DataConfig(root=f"{root}/"))) == summarize_table(
        open_dataset(DataConfig(root=str(people)))
    )


def test_regdb_identity_is_the_directory_name(people, tmp_path, caplog):
    root = shutil.copytree(people, tmp_path / "copy")
    index, config = root / "idx/train_visible_1.txt", DataConfig(root=str(root))
    clean = index.read_text()
    index.write_text(clean + "Visible/new person/a 1.jpg 77\n")
    table = open_dataset(config).table
    assert table.path[table.get_indices("unused")].tolist() == [str(root / "Visible/new person/a 1.jpg")]
    assert "one modality only: new person" in caplog.text
    for line, cause in [
        ("Visible/0007/0.jpg 77", "both the train and test splits: 0007"),
        ("oops", "line 19"),
        ("Visible/9/0.jpg 0", "label 0"),
    ]:
        index.write_text(clean + line)
        with pytest.raises(InputError, match=cause):
            open_dataset(config)
    with pytest.raises(InputError, match=r"no trial 3\. It has 1, 2"):
        open_dataset(DataConfig(root=str(root), trial=3))


def test_sysu_galleries_match_reference_at_full_size(tmp_path, monkeypatch):
    records = list(csv.DictReader((FOLDER / "sysu_image_counts.csv").read_text().splitlines()))
    counts = {f"cam{c}/{int(row['identity']):04d}": int(row[f"cam{c}"]) for row in records for c in range(1, 7)}
    for name in ("exp", *(f"cam{camera}" for camera in range(1, 7))):
        (tmp_path / name).mkdir()
    for split in ("train", "val", "test"):
        (tmp_path / f"exp/{split}_id.txt").write_text(
            ",".join(row["identity"] for row in records if row["split"] == split)
        )
    # Listing 45,000 empty files would test only the file system.
    monkeypatch.setattr(
        benchmarks,
        "find_image_files",
        lambda f: [f"{f}/{n + 1:04d}.jpg" for n in range(counts[f"{f.parent.name}/{f.name}"])],
    )
    rng, permutations = np.random.default_rng(0), np.empty((6, 1), object)
    for camera in range(6):
        permutations[camera, 0] = np.empty((533, 1), object)
        for identity in range(533):
            numbers = np.tile(np.arange(counts.get(f"cam{camera + 1}/{identity + 1:04d}", 0)) + 1, (10, 1))
            permutations[camera, 0][identity, 0] = rng.permuted(numbers, axis=1)
    scipy.io.savemat(tmp_path / "permutations.mat", {"rand_perm_cam": permutations})

    dataset = open_dataset(DataConfig("sysu", str(tmp_path), official_galleries=str(tmp_path / "permutations.mat")))
    table, protocols = dataset.table, {protocol.name: protocol for protocol in dataset.protocols}
    assert [
        len(table.get_identities("train")),
        len(table.get_indices("train", False)),
        len(table.get_indices("train", True)),
    ] == [
        395,
        22258,
        11909,
    ]
    assert [len(protocol.galleries[9]) for protocol in dataset.protocols] == [
        301,
        301,
        112,
        112,
        3010,
        3010,
        1120,
        1120,
    ]

    def get_gallery_paths(name, trial):
        return [path.removeprefix(f"{tmp_path}/") for path in table.path[protocols[name].galleries[trial]]]

    for key, expected in json.loads((FOLDER / "sysu_galleries.json").read_text()).items():
        scene, trial = key.split("/")
        assert get_gallery_paths(f"{scene} search, single-shot, community", int(trial)) == expected
    assert get_gallery_paths("all search, multi-shot, official", 4)[:10] == [
        f"cam1/0006/{n:04d}.jpg" for n in permutations[0, 0][5, 0][4, :10]
    ]
    queries, gallery = dataset.protocols[2].queries, dataset.protocols[2].galleries[0]
    columns = table.identity[queries], table.identity[gallery], table.camera[queries], table.camera[gallery]
    assert (len(queries), hos_jax.score(rng.random((3803, 112)), *columns, "sysu").query_count) == (3803, 2208)


def write_sysu(people, root):
    (root / "exp").mkdir(parents=True)
    for split, ids in {"train": "0,1,2,3", "val": "4,5", "test": "6,7,8,9,10,11"}.items():
        (root / f"exp/{split}_id.txt").write_text(ids)
    for camera in range(1, 7):
        shutil.copytree(people / ("Thermal" if camera in (3, 6) else "Visible"), root / f"cam{camera}")


def write_llcm(people, root):
    (root / "idx").mkdir(parents=True)
    (root / "idx/test_id.txt").write_text("6,7,8,9,10,11\n")
    for llcm_name, regdb_name in (("vis", "visible"), ("nir", "thermal")):
        for directory in (llcm_name, f"test_{llcm_name}/cam1", f"test_{llcm_name}/cam4"):
            shutil.copytree(people / regdb_name.title(), root / directory)
        (root / f"idx/train_{llcm_name}.txt").write_text(
            (people / f"idx/train_{regdb_name}_1.txt").read_text().replace(regdb_name.title(), llcm_name)
        )


@pytest.mark.parametrize(
    ("layout", "write", "sizes"), [("sysu", write_sysu, [24, 12, 72, 36]), ("llcm", write_llcm, [12, 12])]
)
def test_layout_gives_same_results_from_files_and_tfds(layout, write, sizes, people, tmp_path, capsys):
    write(people, tmp_path / "data")
    results = hos_jax.fit(create_tiny_config(tmp_path / "data", data__layout=layout, max_steps=2), tmp_path / "files")
    assert [(s["protocol"], s["galleries"], s["gallery_images"]) for s in results["searches"]] == [
        (layout, 10, n) for n in sizes
    ]

    pytest.importorskip("tensorflow_datasets")
    prepare.main(
        [
            f"--config={TINY}",
            f"--config.data.layout={layout}",
            f"--config.data.root={tmp_path}/data",
            f"--out={tmp_path}/tfds",
        ]
    )
    root = capsys.readouterr().out.rpartition("=")[2].strip()
    assert (detect_layout(str(tmp_path / "data")), detect_layout(root)) == (layout, "tfds")
    shutil.rmtree(tmp_path / "data")
    from_tfds = hos_jax.fit(create_tiny_config(root, data__layout="tfds", max_steps=2), tmp_path / "prepared")
    assert from_tfds["searches"] == results["searches"]
    np.testing.assert_array_equal(read_weights(tmp_path / "prepared"), read_weights(tmp_path / "files"))
    assert "tensorflow" not in sys.modules


def test_dataset_without_valid_match_is_rejected_before_training(people, tmp_path):
    write_llcm(people, tmp_path / "data")
    for modality in ("vis", "nir"):
        shutil.rmtree(tmp_path / f"data/test_{modality}/cam4")
    with pytest.raises(InputError, match="No query can have a match"):
        hos_jax.fit(create_tiny_config(tmp_path / "data", data__layout="llcm"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


MANIFEST = "path,identity,modality,camera,split\n" + "".join(
    f"{modality}/{identity} a.png,{identity},{modality},12,{split}\n"
    for identity, split in (("007", "train"), ("7", "test"), ("Zoë", "test"))
    for modality in ("RGB", "nir")
)


def open_manifest(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return open_dataset(DataConfig("custom", str(tmp_path / "m.csv")))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy cameras;;;;\r\n\r\n"
        + MANIFEST.replace(",", ";").replace("identity", " Identity ").replace("\n", "\r\n")
        + ";;;;\r\n",
        MANIFEST.replace(",", "\t").replace("/", "\\").replace("test", "Test"),
        "".join(", ".join(f'"{cell}"' for cell in line.split(",")) + ",\n" for line in MANIFEST.splitlines()),
    ],
)
def test_manifest_variants_give_the_same_table(text, tmp_path):
    clean = open_manifest(tmp_path, MANIFEST)
    assert clean.table.identity.tolist() == ["007", "007", "7", "7", "Zoë", "Zoë"]
    assert summarize_table(open_manifest(tmp_path, text)) == summarize_table(clean)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MANIFEST.encode("cp1252"), "not UTF-8"),
        (MANIFEST.replace("identity", "name"), "no column named identity"),
        (MANIFEST.replace(",nir", ",depth"), "line 3: Unknown modality 'depth'"),
        (MANIFEST.replace(",7,", ",,"), "line 4: the identity is empty"),
        (MANIFEST + "RGB/7 a.png,8,RGB,12,test", "line 8: .*listed earlier"),
        (MANIFEST.replace(",nir", ",vis"), "No query can have a match"),
        (MANIFEST.replace("Zoë,", "-1,").replace(",7,nir", ",-1,nir"), "No query can have a match"),
        (MANIFEST.replace(",test", ',"test', 1), "line 4: a quote is not closed"),
        (MANIFEST.replace(",7,", f",{'7' * 100_000},"), "line 4: the identity .* the limit is 256"),
        ("path,identity,modality,x,y,w\n", "'h' is missing"),
        ("path;identity;modality;x;y;w;h\na;1;ir;1.200;5,5;10;30", "line 2: .*thousands separators"),
        ("path,identity,modality,bbox\n", "four columns x, y, w, h"),
        ("path,identity,modality,x,y,w,h\na,1,ir,0.5,0.5,0.1,0.3", "line 2: .* in pixels"),
        ("path,identity,modality,x,y,w,h\na,1,ir,5,5,,30", "line 2: w is ''"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_manifest_is_rejected(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        open_manifest(tmp_path, text)


def test_directories_are_split_by_seed_and_summarized(people, tmp_path, capsys):
    root = shutil.copytree(people, tmp_path / "my cameras", ignore=shutil.ignore_patterns("idx"))
    for system_file in ("Visible/0001/Thumbs.db", "Visible/.DS_Store", "Thermal/0002/._x.jpg"):
        (root / system_file).touch()
    test_identities = [
        open_dataset(DataConfig("custom", str(root), split_seed=seed)).table.get_identities("test").tolist()
        for seed in (0, 0, 1)
    ]
    assert test_identities[0] == test_identities[1] != test_identities[2]
    check.main([str(root)])
    printed = " ".join(capsys.readouterr().out.split())
    assert "train visible 10 30 1 3 to 3" in printed
    assert "All 72 images can be read" in printed
    (root / "Visible/0001/0.jpg").write_text("")
    with pytest.raises(InputError, match=r"0001/0\.jpg"):
        check.main([str(root)])


def test_manifest_identity_in_two_unicode_forms_is_one_identity(tmp_path):
    table = open_manifest(tmp_path, MANIFEST.replace(",Zo\u00eb,nir", ",Zoe\u0308,nir")).table
    assert table.get_identities("test").tolist() == ["7", "Zo\u00eb"]


def test_distractors_are_tested_and_never_trained_on(tmp_path, caplog):
    distractors = "a.png,-1,rgb,1,train\nb.png,-1,ir,1,train\nc.png,-1.0,ir,1,test\n"
    dataset = open_manifest(tmp_path, MANIFEST + distractors)
    assert dataset.table.split[dataset.table.identity == "-1"].tolist() == ["unused", "unused", "test"]
    assert len(dataset.protocols[0].galleries[0]) == 3
    assert "Excluded 2 training images" in caplog.text


@pytest.mark.parametrize(("columns", "box"), [("x,y,w,h", "{left},1,4,8"), ("x1,y1,x2,y2", "{left}.2,1,{right}.2,9")])
def test_manifest_boxes_are_cropped_from_files_and_tfds(columns, box, tmp_path):
    frame = np.random.default_rng(0).integers(0, 256, (10, 16, 3), np.uint8)
    Image.fromarray(frame).save(tmp_path / "frame.png")
    labels = ["a,rgb,train", "a,ir,train", "b,rgb,test", "b,ir,test"]
    records = [f"frame.png,{label},{box.format(left=4 * i, right=4 * i + 4)}" for i, label in enumerate(labels)]
    dataset = open_manifest(tmp_path, "\n".join([f"path,identity,modality,split,{columns}", *records]))
    expected = np.split(frame[1:9], 4, axis=1)
    np.testing.assert_array_equal(ImageCache(dataset.table.path, 8, 4)[np.arange(4)], expected)

    pytest.importorskip("tensorflow_datasets")
    root = prepared.write_prepared_dataset(dataset, str(tmp_path / "tfds"))
    table = open_dataset(DataConfig("tfds", root)).table
    np.testing.assert_array_equal(ImageCache(table.path, 8, 4)[np.arange(4)], expected)


def test_unusable_entry_is_an_error_only_in_a_modality_directory(people, tmp_path, caplog):
    root = shutil.copytree(people, tmp_path / "data", ignore=shutil.ignore_patterns("idx"))
    (root / "source.mp4").touch()
    (root / "Visible/0001/parent").symlink_to("..")
    assert len(open_dataset(DataConfig("custom", str(root))).table) == 72
    assert "source.mp4" in caplog.text
    os.mkfifo(root / "Visible/0001/live.jpg")
    with pytest.raises(InputError, match=r"live\.jpg: not a regular file"):
        open_dataset(DataConfig("custom", str(root)))


def test_damaged_prepared_dataset_gives_original_content_or_input_error(people, tmp_path, monkeypatch):
    pytest.importorskip("tensorflow_datasets")
    root = prepared.write_prepared_dataset(open_dataset(DataConfig(root=str(people))), str(tmp_path / "tfds"))
    monkeypatch.setenv("HOS_JAX_CACHE", str(tmp_path / "cache"))

    def read_content():
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        dataset = prepared.read_prepared_dataset(root)
        table = dataset.table
        return (
            dataset.layout,
            dataset.synthetic,
            summarize_table(dataset)[1:],
            [Path(p).read_bytes() for p in table.path],
        )

    expected, rng, error_count = read_content(), np.random.default_rng(0), 0
    for file in 4 * sorted(Path(root).iterdir()):
        content = file.read_bytes()
        file.write_bytes(damage_bytes(content, rng))
        try:
            assert read_content() == expected, file
        except InputError:
            error_count += 1
        file.write_bytes(content)
    assert error_count >= 10

    assert read_content() == expected
    shutil.rmtree(root)
    ImageCache([str(people / "Visible/0000/0.jpg")], 8, 4)
    assert not list((tmp_path / "cache").rglob("*.jpg"))
