"""The HTML report, its figures' files, and the scores by query, by camera and by pair."""

import csv
import shutil
import stat
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_curve

import hos_jax
from hos_jax import InputError
from hos_jax.config import replace_fields
from hos_jax.data.table import ImageTable, Row, create_bidirectional_protocols
from hos_jax.inference.model import Model
from hos_jax.model.network import initialize_variables
from hos_jax.report import __main__ as report
from hos_jax.report import figures, montages
from hos_jax.report.attribution import explain_similarity
from hos_jax.report.data import compute_report_data
from hos_jax.report.montages import compute_effective_rank
from hos_jax.scoring import evaluation
from hos_jax.scoring.breakdown import PairHistogram, score_cameras
from tests.hos.equations import l2_normalize
from tests.hos.support import create_tiny_config, perturb_weights


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report_data(model):
    return compute_report_data(model, model.stored.config.data, flip=True)


@pytest.fixture(scope="module")
def random_test_set():
    """A table of 20 identities and distractors on three cameras, and embeddings that partly follow the identities."""
    rng = np.random.default_rng(0)
    identities, cameras = rng.integers(-1, 20, 400), rng.choice(["a", "b", "c"], 400)
    rows = (Row("", str(identities[index]), cameras[index], index % 2 == 1, "test") for index in range(400))
    vectors = rng.standard_normal((21, 8), np.float32)[identities] + rng.standard_normal((400, 8), np.float32)
    return ImageTable.from_rows(rows), evaluation.EmbeddingTable(np.arange(400), l2_normalize(vectors))


def read_records(file):
    with file.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_report_files_are_private_self_contained_and_escaped_without_absolute_paths(run, people, tmp_path):
    name = '="><script>$x^$&amp;'
    with (tmp_path / "data.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(
            [("path", "identity", "modality", "camera")]
            + [
                (path, name + path.parent.name, modality, f"$^${path.stem}")
                for modality in ("Visible", "Thermal")
                for path in sorted((people / modality).glob("*/*"))[18:]
            ]
        )
    workdir = shutil.copytree(run, tmp_path / name)
    report.main([f"--model={workdir}", f"--data={tmp_path}/data.csv"])
    html, directory = (workdir / "report.html").read_text(), workdir / "report-figures"
    page = ParsedPage(html)
    assert "script" not in [tag for tag, _ in page.tags]
    thumbnail_count = [tag for tag, _ in page.tags].count("figure")
    assert page.text.count(name) == 1 + thumbnail_count
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 12 + thumbnail_count
    assert all(source.startswith("data:image/") for source in sources)
    assert "Rank-1Rank-5Rank-10Rank-20mAPmINPIdentitiesQueriesUnmatchedGallery" in page.text
    assert "<td>6</td><td>18</td><td>0</td><td>18</td>" in html

    assert len(list(directory.iterdir())) == 3 * 14
    for file in (workdir / "report.html", *directory.iterdir()):
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert not any(bytes(parent) in file.read_bytes() for parent in (tmp_path, run.parent, people.parent))
    for file in directory.glob("*.svg"):
        assert f"{file.stem}.pdf" in page.text
        assert ElementTree.parse(file).getroot().tag.endswith("svg")
        assert file.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
        assert read_records(file.with_suffix(".csv"))
    assert "$^$0" in ElementTree.parse(directory / "cameras-1.svg").getroot().itertext()
    queries = read_records(directory / "queries.csv")
    assert [record["protocol"] for record in queries] == 18 * ["visible to infrared"] + 18 * ["infrared to visible"]
    assert all(record["identity"].startswith(f"'{name}") for record in queries)


def test_report_does_not_overwrite_input(run, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    (tmp_path / "link.html").symlink_to(workdir / "model.safetensors")
    (tmp_path / "manifest.html").write_text("path,identity,modality\n")
    for output_path in (workdir / "config.json", tmp_path / "link.html", tmp_path / "manifest.html"):
        content = output_path.read_bytes()
        with pytest.raises(InputError, match="--out"):
            report.main([f"--model={workdir}", f"--data={tmp_path}/manifest.html", f"--out={output_path}"])
        assert output_path.read_bytes() == content


def test_queries_are_sorted_by_average_precision_in_both_directions(report_data):
    table, get_embeddings = report_data.dataset.table, report_data.embeddings.get_embeddings
    for direction, scores in zip(report_data.directions, report_data.scores, strict=True):
        gallery = direction.protocol.galleries[0]
        expected = [
            average_precision_score(
                table.identity[gallery] == table.identity[query], get_embeddings(gallery) @ get_embeddings(query)
            )
            for query in direction.sorted_queries
        ]
        assert direction.average_precisions == pytest.approx(expected)
        assert np.mean(expected) == pytest.approx(scores["mAP"])
        shown = [example.average_precision for example in direction.examples]
        assert shown == sorted(shown)
        assert (shown[0], shown[-1]) == pytest.approx((min(expected), max(expected)))
        assert len({table.identity[example.query_index] for example in direction.examples[:6]}) == 6


def test_second_model_shows_first_models_queries_unless_test_images_differ(model, report_data, unseen_dataset):
    data, first_direction = model.stored.config.data, report_data.directions[0]
    reference = report_data._replace(directions=[first_direction._replace(examples=first_direction.examples[::-1])])
    second = compute_report_data(perturb_weights(model), data, True, reference)
    expected = [example.query_index for example in reference.directions[0].examples]
    assert [example.query_index for example in second.directions[0].examples] == expected

    other_data = replace_fields(data, {"layout": "custom", "root": str(unseen_dataset)})
    other = compute_report_data(model, other_data, True, reference).directions[0]
    assert other.examples[0].query_index == other.sorted_queries[0]


def test_grad_cam_explains_similarity_to_nearest_true_match_in_both_modalities(model, report_data):
    table, get_embeddings = report_data.dataset.table, report_data.embeddings.get_embeddings
    direction = report_data.directions[0]
    queries = np.array([example.query_index for example in direction.explained_examples])
    gallery = direction.protocol.galleries[0]
    same_identity = table.identity[queries, None] == table.identity[gallery]
    matches = gallery[np.where(same_identity, get_embeddings(queries) @ get_embeddings(gallery).T, -1).argmax(1)]
    for actual, images, targets, infrared in (
        (direction.query_explanation, queries, matches, False),
        (direction.match_explanation, matches, queries, True),
    ):
        expected = explain_similarity(model, report_data.image_cache[images], infrared, get_embeddings(targets))
        np.testing.assert_array_equal(actual.grad_cam, expected.grad_cam)
        assert actual.grad_cam.any()


def test_grad_cam_changes_sign_with_the_target_and_is_zero_for_the_images_own_embedding(model, report_data):
    pixels = report_data.image_cache[[example.query_index for example in report_data.directions[0].explained_examples]]
    own_embeddings = model.embed(list(pixels), "visible", flip=False)
    targets = l2_normalize(np.random.default_rng(0).standard_normal(own_embeddings.shape, np.float32))
    positive, negative, own = (
        explain_similarity(model, pixels, False, values).grad_cam for values in (targets, -targets, own_embeddings)
    )
    assert positive.any() and negative.any()
    assert not (positive * negative).any()
    assert own.max() < 1e-3 * positive.max()  # The cosine is at its maximum.


def test_grad_cam_of_vit_without_stripes_passes_through_class_token(model):
    config = create_tiny_config(recipe="strong", model__stripes=0, model__depth=1, model__insert_after=1)
    vit = Model(model.stored._replace(config=config, variables=initialize_variables(config.model, 6, seed=0)))
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (2, 56, 56, 3), np.uint8)
    targets = l2_normalize(rng.standard_normal((2, vit.dimension), np.float32))
    grad_cam = explain_similarity(vit, pixels, True, targets).grad_cam
    assert grad_cam.shape == (2, 4, 4)
    assert grad_cam.any((1, 2)).all()


def test_roc_equals_scikit_learn_on_pairs_that_camera_rule_ranks(random_test_set, monkeypatch):
    table, embeddings = random_test_set
    monkeypatch.setattr(evaluation, "_BLOCK_SIZE", 1 << 13)
    pairs = PairHistogram.from_protocol(create_bidirectional_protocols(table, protocol="llcm")[0], table, embeddings)
    is_match = (table.identity[::2, None] == table.identity[1::2]) & (table.identity[1::2] != "-1")
    is_ranked = ~(is_match & (table.camera[::2, None] == table.camera[1::2]))
    similarities = embeddings.embeddings[::2] @ embeddings.embeddings[1::2].T
    false_rates, true_rates, _ = roc_curve(is_match[is_ranked], similarities[is_ranked], drop_intermediate=False)
    assert pairs.match_counts.sum() == is_match[is_ranked].sum()
    assert pairs.mismatch_counts.sum() == (~is_match).sum()
    for rate in (0.1, 0.01, 0.001):
        expected = true_rates[false_rates <= rate].max()
        assert pairs.compute_true_positive_rate(rate) == pytest.approx(expected, abs=1 / pairs.match_counts.sum())
    assert pairs.compute_true_positive_rate(0.0001) is None


def test_camera_scores_equal_scores_of_each_submatrix(random_test_set):
    table, embeddings = random_test_set
    protocol = create_bidirectional_protocols(table, protocol="llcm")[0]
    results = score_cameras(protocol, table, embeddings)
    assert len(results) == 3 + 3 * 2  # Under LLCM's rule, a query has no match on its own camera.
    for actual in results:
        queries, gallery = protocol.queries, protocol.galleries[0]
        queries = queries[table.camera[queries] == actual.query_camera]
        if actual.gallery_camera is not None:
            gallery = gallery[table.camera[gallery] == actual.gallery_camera]
        distances = 1 - embeddings.embeddings[queries] @ embeddings.embeddings[gallery].T
        labels = table.identity[queries], table.identity[gallery], table.camera[queries], table.camera[gallery]
        expected = hos_jax.score(distances, *labels, protocol="llcm")
        assert actual[2:] == pytest.approx((expected.query_count, expected.rank1, expected.mAP))


def test_figures_do_not_assume_loss_names_cameras_or_hypergraph(report_data):
    step_metrics = {"seconds": 1.0, "learning_rate": 0.1, "skipped": False, "_my $^$ term": -0.5, "loss": 2.0}
    direction = report_data.directions[0]
    other_run = report_data._replace(
        metrics=[{"step": step, **step_metrics} for step in (1, 2)],
        directions=[direction._replace(query_explanation=direction.query_explanation._replace(incidence=None))],
    )
    plot = figures.plot_losses(other_run)
    plot.figure.draw_without_rendering()
    assert [text.get_text() for text in plot.figure.legends[0].get_texts()] == ["loss", r"_my \$^\$ term"]
    assert plot.records[1:3] == [("loss", 2, 2.0), ("_my $^$ term", 1, -0.5)]
    assert figures.plot_modality_distance(other_run) is None
    assert figures.plot_cameras(other_run, direction) is None
    assert montages.plot_hyperedges(other_run) is None
    assert figures.plot_losses(report_data._replace(metrics=[])) is None


def test_effective_rank_is_one_for_equal_hyperedges_and_full_for_disjoint_ones():
    assert compute_effective_rank(np.tile([[1], [0], [1], [0]], 4)) == pytest.approx(1)
    assert compute_effective_rank(np.eye(4)) == pytest.approx(4)
