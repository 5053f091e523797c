"""Indexing and searching images, and the commands search and embed."""

import csv
import io
import json
import os
import shutil
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import hos_jax
from hos_jax import InputError, embed
from hos_jax.inference.model import Model
from hos_jax.inference.storage import PROJECTION
from hos_jax.search import __main__ as search
from hos_jax.search import base
from hos_jax.search import gallery as gallery_module
from hos_jax.search.items import list_items
from ish_jax.retrieval.picture import GREEN, RED
from tests.hos.support import start_process, wait_until


def list_images(directory):
    return sorted(map(str, directory.glob("**/*.jpg")))


def write_manifest(file, header, rows):
    file.write_text("\n".join([header, *rows]), "utf-8")
    return file


def count_marks(picture):
    """Returns the numbers of green and of red borders."""
    pixel_counts = {"#" + bytes(color).hex(): count for count, color in picture.getcolors(2**20)}
    return tuple(round(pixel_counts.get(color, 0) / (86 * 166 - 80 * 160)) for color in (GREEN, RED))


@pytest.fixture(scope="module")
def full_gallery(model, unseen_dataset):
    gallery = hos_jax.Gallery(model)
    assert gallery.add(unseen_dataset) == (2 * 20 * 3, 0, [])
    return gallery


@pytest.mark.parametrize(("modality", "among"), [("visible", "infrared"), ("infrared", "visible")])
def test_search_ranks_by_cosine_similarity(model, unseen_dataset, full_gallery, modality, among):
    queries, targets = list_images(unseen_dataset / modality)[:7], list_images(unseen_dataset / among)
    similarities = model.embed(queries, modality) @ model.embed(targets, among).T
    results = full_gallery.search(queries, top=5, among=among)
    for query, result, row in zip(queries, results, similarities, strict=True):
        assert (result.query, result.modality) == (query, modality)
        actual = [match.similarity for match in result.matches]
        np.testing.assert_allclose(actual, np.sort(row)[:-6:-1], atol=3e-4)
        np.testing.assert_allclose(actual, [row[targets.index(match.name)] for match in result.matches], atol=3e-4)
    assert full_gallery.search([]) == []


@pytest.mark.parametrize(("modality", "other"), [("visible", "infrared"), ("infrared", "visible")])
def test_search_ranks_modalities_apart_with_other_modality_first(unseen_dataset, full_gallery, modality, other):
    query = unseen_dataset / modality / "1002/0.jpg"
    (result,) = full_gallery.search(Image.open(query), modality, top=4)
    assert result.matches[:4] == full_gallery.search(Image.open(query), modality, 4, among=other)[0].matches
    assert [match.modality for match in result.matches] == [other] * 4 + [modality] * 4
    assert result.matches[4].name == str(query)
    assert len(full_gallery.search(query, top=10**30)[0].matches) == 120


@pytest.mark.parametrize("query_count", [1, 8])
def test_search_is_exact_for_a_dimension_that_is_padded(model, unseen_dataset, query_count):
    kernel = np.random.default_rng(0).standard_normal((model.dimension, 21), np.float32)
    projection = {"mean": np.zeros((2, model.dimension), np.float32), "kernel": kernel}
    model = Model(model.stored._replace(variables={**model.stored.variables, PROJECTION: projection}))
    images = list_images(unseen_dataset / "infrared")[:16]
    gallery, embeddings = hos_jax.Gallery(model), model.embed(images, "infrared")
    gallery.add(images)
    similarities = [[match.similarity for match in result.matches] for result in gallery.search(images[:query_count])]
    np.testing.assert_allclose(similarities, -np.sort(-embeddings[:query_count] @ embeddings.T)[:, :10], atol=5e-3)


def test_add_embeds_only_new_and_changed_files(model, unseen_dataset, tmp_path):
    directory, index = shutil.copytree(unseen_dataset / "infrared/1000", tmp_path / "night"), tmp_path / "new/index"
    with hos_jax.Gallery(model, index) as gallery:
        assert gallery.add(directory, "visible") == (3, 0, [])
    shutil.copy(unseen_dataset / "infrared/1001/0.jpg", directory / "0.jpg")
    with hos_jax.Gallery(model, index) as gallery, hos_jax.Gallery(model, index) as other:
        assert other.search(directory / "1.jpg", "visible")[0].matches[0].modality == "visible"
        assert gallery.add(directory) == (1, 2, [])
        shutil.copy(unseen_dataset / "infrared/1002/0.jpg", directory / "new.jpg")
        assert gallery.add(directory, "infrared") == (4, 0, [])
        best = other.search(unseen_dataset / "infrared/1001/0.jpg")[0].matches[0]
        assert (best.name, best.similarity) == (str(directory / "0.jpg"), pytest.approx(1, abs=1e-3))


def test_modality_is_never_guessed_from_color(model, run, unseen_dataset, full_gallery, tmp_path):
    query = shutil.copy(unseen_dataset / "visible/1000/0.jpg", tmp_path)
    with pytest.raises(InputError, match=r"modality of .*0\.jpg is not stated.*--query_modality"):
        full_gallery.search(query)
    with pytest.raises(InputError, match="not stated"):
        full_gallery.search(np.zeros((8, 8), np.uint8))
    with pytest.raises(InputError, match="--gallery_modality"):
        hos_jax.Gallery(model).add(tmp_path)
    with pytest.raises(InputError, match="--query_modality"):
        search.main([f"--model={run}", f"--query={query}", f"--gallery={unseen_dataset}", f"--index={tmp_path}/index"])
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize(
    ("image", "given", "expected"),
    [
        ("Thermal/anna/0.jpg", "Thermal/anna/0.jpg", True),
        ("site/rgb/a/b/c/0.jpg", "site", False),
        ("visible/Nir/0.jpg", "visible/Nir", False),
        ("photos/Nir/0.jpg", "photos", None),
        ("thermal/queries/day/0.jpg", "thermal/queries/day", None),
        ("thermal/visible/anna/0.jpg", "thermal", None),
        ("thermal/visible/anna/0.jpg", "thermal/visible", False),
        ("home/nir/0.jpg", "home/nir/0.jpg", None),
    ],
)
def test_directory_names_state_modality(tmp_path, monkeypatch, image, given, expected):
    monkeypatch.setenv("HOME", str(tmp_path / "home/nir"))
    (tmp_path / image).parent.mkdir(parents=True)
    (tmp_path / image).touch()
    (item,), _ = list_items(tmp_path / given, None, tracklets=False)
    assert item.infrared is expected


def test_invalid_arguments_raise_input_error_with_cause(model, unseen_dataset, tmp_path):
    gallery, query = hos_jax.Gallery(model), unseen_dataset / "visible/1000/0.jpg"
    with pytest.raises(InputError, match="holds no images"):
        gallery.search(query)
    gallery.add(unseen_dataset / "infrared/1000")
    (tmp_path / "empty").mkdir()
    long_identity = write_manifest(tmp_path / "long.csv", "path,identity", [f"{query},{'a' * 100_000}"])
    for attempt, cause in [
        (lambda: gallery.add(unseen_dataset, "infrared"), "says that it is not infrared"),
        (lambda: gallery.add(tmp_path / "empty"), "no images in"),
        (lambda: gallery.add(""), "No such file"),
        (lambda: gallery.add(np.zeros((8, 8), np.uint8)), "need names"),
        (lambda: gallery.add(long_identity), "the limit is"),
        (lambda: gallery.remove(""), "empty"),
        (lambda: gallery.search(query, top=0), "at least 1"),
        (lambda: gallery.search(query, threshold=80), "from -1 to 1"),
        (lambda: gallery.search(query, threshold=float("nan")), "from -1 to 1"),
        (lambda: gallery.search(query, among="visible"), "holds no visible images"),
        (lambda: gallery.search(unseen_dataset / "SYNTHETIC.txt"), "no header row"),
        (lambda: gallery.search({"frame": np.zeros((8, 8))}, "visible"), "frame: .*float64"),
    ]:
        with pytest.raises(InputError, match=cause):
            attempt()


def test_add_reports_nan_embeddings_and_stores_none(model, unseen_dataset):
    variables = jax.tree.map(lambda value: value * np.nan, model.stored.variables)
    gallery = hos_jax.Gallery(Model(model.stored._replace(variables=variables)))
    result = gallery.add(unseen_dataset / "infrared/1000")
    assert (len(gallery), len(result.unreadable)) == (0, 3)
    assert "NaN" in result.unreadable[0]


def test_add_reports_unusable_files_and_indexes_remaining_images(model, run, unseen_dataset, tmp_path, caplog):
    directory = shutil.copytree(unseen_dataset / "infrared", tmp_path / "infrared")
    (directory / "1007/1.jpg").write_bytes((directory / "1007/1.jpg").read_bytes()[:700])
    (directory / "1008/0.jpg").rename(directory / "1008/0.jfif")
    (directory / "1009/clip\x1b[2J.mp4").write_bytes(b"video")
    (directory / "1009/parent").symlink_to(directory)
    os.mkfifo(directory / "1009/live.jpg")
    with pytest.raises(InputError, match="3 unreadable"):
        search.main([f"--model={run}", f"--gallery={directory}", f"--index={tmp_path}/index"])
    assert all(name in caplog.text for name in ("1007/1.jpg", r"clip\x1b[2J.mp4", "live.jpg"))
    gallery = hos_jax.Gallery(model, tmp_path / "index")
    added, unchanged, unreadable = gallery.add(directory)
    assert (added, unchanged, len(unreadable)) == (0, 59, 3)
    assert gallery.unreadable == unreadable


def test_manifest_boxes_are_cropped_and_drawn(model, unseen_dataset, tmp_path):
    crops = [Image.open(unseen_dataset / f"visible/{identity}/0.jpg") for identity in (1000, 1001)]
    width, height = crops[0].size
    Image.fromarray(np.hstack(crops)).save(tmp_path / "frame.png")
    rows = [f"frame.png,visible,{x},0,{width},{height}" for x in (0, width)]
    gallery = hos_jax.Gallery(model)
    assert gallery.add(write_manifest(tmp_path / "boxes.csv", "path,modality,x,y,w,h", rows)).added == 2
    (result,) = gallery.search(crops[1], "visible", top=1)
    assert result.matches[0].name == f"{tmp_path}/frame.png#{width},0,{width},{height}"
    assert result.matches[0].similarity == pytest.approx(1, abs=1e-3)
    picture = np.asarray(hos_jax.ranked_picture([result]))
    np.testing.assert_array_equal(picture[10:170, 10:90], picture[10:170, 120:200])
    assert gallery.remove(tmp_path / "frame.png") == 2


def test_search_omits_replaced_file_until_it_is_added_again(model, run, unseen_dataset, tmp_path, caplog):
    (directory := tmp_path / "infrared").mkdir()
    images = [Image.open(unseen_dataset / f"infrared/{1000 + number}/0.jpg") for number in range(4)]
    for number in range(3):
        images[number].save(directory / f"{number}.bmp")
    gallery, query = hos_jax.Gallery(model, tmp_path / "index"), unseen_dataset / "infrared/1000/0.jpg"
    gallery.add(directory)
    replaced, status = directory / "0.bmp", (directory / "0.bmp").stat()
    os.utime(directory / "1.bmp")
    images[3].save(replaced)
    os.utime(replaced, ns=(status.st_atime_ns, status.st_mtime_ns))  # the same size and time, as after `cp -p`
    (result,) = gallery.search(query, top=2)
    assert {os.path.basename(match.name) for match in result.matches} == {"1.bmp", "2.bmp"}
    assert gallery.changed == [str(replaced)]
    with pytest.raises(InputError, match="1 entries whose files have changed"):
        search.main([f"--model={run}", f"--query={query}", f"--index={tmp_path}/index"])
    assert "0.bmp has changed" in caplog.text
    gallery.add(directory)
    best = gallery.search(images[3], "infrared")[0].matches[0]
    assert (best.name, best.similarity) == (str(replaced), pytest.approx(1, abs=1e-3))


def test_remove_erases_exactly_named_entries(model, run, unseen_dataset, tmp_path):
    for name in ("cam", "cam#2", "cam2", "Zoe\u0308", "listed"):
        shutil.copytree(unseen_dataset / "infrared/1000", tmp_path / name)
    manifest = write_manifest(tmp_path / "list.csv", "path", ["listed/0.jpg", "listed/1.jpg"])
    index, image = tmp_path / "index", np.zeros((9, 5), np.uint8)
    gallery = hos_jax.Gallery(model, index)
    gallery.add(tmp_path, "infrared")
    gallery.add({"live": image, "live#2": image, "live/3": image}, "infrared")
    assert [gallery.remove(name) for name in (tmp_path / "cam", tmp_path / "Zo\u00eb", manifest, "live")] == [
        3,
        3,
        2,
        1,
    ]
    assert b"cam/0.jpg" not in index.read_bytes()

    gallery.add(manifest, "infrared")
    manifest.unlink()
    assert gallery.remove(manifest) == 2
    with pytest.raises(InputError, match=r"holds nothing from '[^']*typo'\. Removed 3 images"):
        search.main([f"--model={run}", f"--index={index}", "--remove", f"{tmp_path}/cam2", f"{tmp_path}/typo"])
    names = {match.name.removeprefix(f"{tmp_path}/") for match in gallery.search(image, "visible")[0].matches}
    assert names == {"cam#2/0.jpg", "cam#2/1.jpg", "cam#2/2.jpg", "listed/2.jpg", "live#2", "live/3"}


def test_keyboard_interrupt_keeps_embedded_images(model, unseen_dataset, tmp_path, monkeypatch):
    def embed_then_interrupt(*arguments, embed_items=base.embed_items):
        yield from list(embed_items(*arguments))[:17]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(base, "embed_items", embed_then_interrupt)
        hos_jax.Gallery(model, tmp_path / "index").add(unseen_dataset)
    assert hos_jax.Gallery(model, tmp_path / "index").add(unseen_dataset) == (103, 17, [])


def test_killed_indexer_keeps_committed_entries(model, run, unseen_dataset, tmp_path):
    for copy in range(12):
        shutil.copytree(unseen_dataset / "infrared", tmp_path / f"infrared/{copy}")
    index = tmp_path / "index"
    with hos_jax.Gallery(model, index) as gallery:
        gallery.add(unseen_dataset / "visible")
        script = "from hos_jax.search import __main__, base; base._COMMIT_INTERVAL_SECONDS = 0; __main__.main()"
        arguments = [f"--model={run}", f"--gallery={tmp_path}/infrared", f"--index={index}"]
        with start_process([sys.executable, "-c", script, *arguments]) as process:
            wait_until(lambda: len(gallery) > 60, process)
    with hos_jax.Gallery(model, index) as gallery:
        stored_count = len(gallery) - 60
        result = gallery.add([tmp_path / "infrared", unseen_dataset / "visible"])
        assert result == (720 - stored_count, 60 + stored_count, [])
        (result,) = gallery.search(unseen_dataset / "infrared/1000/0.jpg", top=12, among="infrared")
    assert stored_count > 0
    assert [match.similarity for match in result.matches] == pytest.approx([1] * 12, abs=1e-3)


def test_command_prints_each_format_as_text(run, unseen_dataset, tmp_path, capsys):
    directory = shutil.copytree(unseen_dataset / "infrared", tmp_path / "infrared")
    (directory / "1000/0.jpg").rename(directory / "1000" / os.fsdecode(b'\r=1+1,"\xff\n\x1b[2J.jpg'))
    query = unseen_dataset / "visible/1000/0.jpg"

    def run_search(*arguments):
        search.main([f"--model={run}", f"--query={query}", f"--gallery={directory}", "--top=60", *arguments])
        output = capsys.readouterr().out
        assert not {"\r", "\x1b"} & set(output)
        return output

    (record,) = json.loads(run_search("--format=json"))
    assert {match["name"] for match in record["matches"]} == set(list_images(directory))
    rows = list(csv.DictReader(io.StringIO(run_search("--format=csv"))))
    assert [float(row["similarity"]) for row in rows] == [match["similarity"] for match in record["matches"]]
    assert len(run_search(f"--picture={tmp_path}/ranks.png", "--mark_people").splitlines()) == 61
    assert count_marks(Image.open(tmp_path / "ranks.png")) == (3, 57)
    assert (tmp_path / "ranks.png").stat().st_mode & 0o777 == 0o600

    best = record["matches"][0]
    _, no_match, rejected = run_search("--threshold=1", f"--picture={tmp_path}/ranks.png").splitlines()
    assert "no match" in no_match
    assert rejected.split()[1] == "rejected"
    assert rejected.endswith(f"{best['similarity']:.3f}")
    (record,) = json.loads(run_search("--threshold=1", "--format=json"))
    assert (record["matches"], record["rejected"]) == ([], [best])
    (row,) = csv.DictReader(io.StringIO(run_search("--threshold=1", "--format=csv")))
    assert (row["rank"], row["name"], float(row["rejected_similarity"])) == ("", "", best["similarity"])

    with pytest.raises(InputError, match="No such file or directory"):
        search.main([f"--model={run}", f"--query={query}", f"--index={tmp_path}/mistyped"])
    assert not (tmp_path / "mistyped").exists()


def test_mark_people_uses_manifest_identities(model, unseen_dataset, tmp_path):
    def list_rows(modality, identities):
        return [f"{unseen_dataset}/{modality}/{1000 + row}/0.jpg,{name}" for row, name in enumerate(identities)]

    gallery = hos_jax.Gallery(model)
    rows = list_rows("infrared", ["bob", "-1", "Zoe\u0308", "Zo\u00eb"])
    gallery.add(write_manifest(tmp_path / "gallery.csv", "path,identity", rows))
    results = gallery.search(
        write_manifest(tmp_path / "q.csv", "path,identity", list_rows("visible", ["Zo\u00eb", "-1"]))
    )
    assert [count_marks(hos_jax.ranked_picture([result], mark_people=True)) for result in results] == [(2, 2), (0, 4)]


def test_picture_never_overwrites_input(model, run, unseen_dataset, tmp_path):
    (tmp_path / "infrared").mkdir()
    query, target, indexed = (tmp_path / f"infrared/{name}.png" for name in ("query", "target", "indexed"))
    for file in (query, target, indexed):
        Image.open(unseen_dataset / "infrared/1000/0.jpg").save(file)
    (tmp_path / "link.png").symlink_to(query)
    content, index = query.read_bytes(), tmp_path / "index.png"
    hos_jax.Gallery(model, index).add(indexed)
    for picture in (query, target, indexed, index, tmp_path / "link.png"):
        arguments = [f"--query={query}", f"--gallery={target}", f"--index={index}", f"--picture={picture}"]
        with pytest.raises(InputError, match="would overwrite the input"):
            search.main([f"--model={run}", *arguments])
    assert {file.read_bytes() for file in (query, target, indexed)} == {content}


def test_embed_writes_private_file_with_paths_as_given(model, run, unseen_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(unseen_dataset / "infrared/1000", "night")
    write_manifest(tmp_path / "list.csv", "path", ["night/2.jpg"])
    os.mkfifo("night/live.jpg")
    with pytest.raises(InputError, match=r"live\.jpg"):
        embed.main([f"--model={run}", "--modality=infrared", "--out=e.npz", "night", "night/1.jpg", "list.csv"])
    with np.load("e.npz") as arrays:
        assert arrays["paths"].tolist() == [f"night/{number}.jpg" for number in (0, 1, 2, 1, 2)]
        np.testing.assert_allclose(arrays["embeddings"], model.embed(arrays["paths"].tolist(), "infrared"), atol=1e-5)
    assert os.stat("e.npz").st_mode & 0o777 == 0o600


def test_embed_refuses_contradicted_modality_and_overwriting_input(run, unseen_dataset, tmp_path):
    for name in ("infrared", "infrared/1000", "infrared/1000/0.jpg", "."):
        with pytest.raises(InputError, match="says that it is not visible"):
            embed.main([f"--model={run}", "--modality=visible", f"--out={tmp_path}/e.npz", f"{unseen_dataset}/{name}"])
    image = shutil.copy(unseen_dataset / "visible/1000/0.jpg", tmp_path / "image.npz")
    with pytest.raises(InputError, match="would overwrite the input"):
        embed.main([f"--model={run}", "--modality=visible", f"--out={image}", str(tmp_path)])


@pytest.mark.parametrize("query_count", [1, 16])
@pytest.mark.parametrize("cache_vectors", [False, True])
def test_sharded_search_gives_same_ranking(
    model, unseen_dataset, full_gallery, monkeypatch, query_count, cache_vectors
):
    queries = list_images(unseen_dataset / "visible")[:query_count]
    expected = full_gallery.search(queries, top=9)
    monkeypatch.setattr(gallery_module, "_SHARD_SIZE", 7)
    gallery = hos_jax.Gallery(model, cache_vectors=cache_vectors)
    gallery.add(unseen_dataset)
    for result, reference in zip(gallery.search(queries, top=9), expected, strict=True):
        assert [match.name for match in result.matches] == [match.name for match in reference.matches]
