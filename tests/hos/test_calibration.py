"""Calibrated thresholds: the false-accept rate of a query, and the miss rate."""

import logging
import shutil

import numpy as np
import pytest

import hos_jax
from hos_jax import InputError, calibrate
from hos_jax.search.calibration import fit_calibration
from hos_jax.search.labelled import LabelledSets
from hos_jax.search.thresholds import Pairing, fit_score_model
from tests.hos.support import perturb_weights

RATE = 0.1


def normalize(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def sample_frames(rng, centers, frame_count):
    """Returns noisy embeddings (identities, frame_count, 32) that share an offset, as a network's do."""
    return normalize(centers[:, None] + 0.5 + 0.7 * rng.normal(size=(len(centers), frame_count, 32)))


@pytest.fixture(scope="module")
def simulated_calibration():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(200, 32))
    sets = [*sample_frames(rng, centers, 4), *sample_frames(rng, centers, 4)]
    labelled = LabelledSets(sets, list(map(str, range(200))) * 2, [False] * 200 + [True] * 200, [""] * 400)
    return fit_calibration(labelled, RATE, "simulated", True)


@pytest.mark.parametrize("gallery_size", [100, 6000])
@pytest.mark.parametrize(("query_length", "gallery_length"), [(1, 1), (1, 4), (4, 4), (2, 2), (1, 40), (40, 40)])
def test_false_accept_rate_holds_per_query(simulated_calibration, gallery_size, query_length, gallery_length):
    rng = np.random.default_rng(1)
    queries = normalize(sample_frames(rng, rng.normal(size=(2000, 32)), query_length).sum(1))
    gallery = normalize(sample_frames(rng, rng.normal(size=(gallery_size, 32)), gallery_length).sum(1))
    pairing = Pairing(False, True, query_length > 1, gallery_length > 1)
    threshold = simulated_calibration.compute_threshold(pairing, gallery_size, (query_length, gallery_length))
    best_similarities = (queries @ gallery.T).max(1)
    assert np.mean(best_similarities >= threshold.similarity) <= RATE + 3 * np.sqrt(RATE / len(queries))
    assert threshold.similarity < np.quantile(best_similarities, 1 - RATE) + 0.1  # not needlessly strict


def test_miss_rate_predicts_rejections_of_present_identities(simulated_calibration):
    rng = np.random.default_rng(2)
    centers = rng.normal(size=(2000, 32))
    similarities = (sample_frames(rng, centers, 1) * sample_frames(rng, centers, 1)).sum(-1)
    threshold = simulated_calibration.compute_threshold(Pairing(False, True), 1000)
    assert 0.1 < threshold.miss_rate < 0.9
    assert np.mean(similarities < threshold.similarity) == pytest.approx(threshold.miss_rate, abs=0.07)


@pytest.mark.parametrize("gallery_class", [hos_jax.Gallery, hos_jax.TrackletGallery])
def test_search_rejects_absent_people_and_reports_best_candidate(
    model, unseen_dataset, tmp_path, gallery_class, caplog
):
    hos_jax.draw_people(tmp_path, people=80, frames=3, first=5000)
    calibration = hos_jax.calibrate_threshold(model, unseen_dataset, RATE, save=False)
    assert not (model.directory / "calibration.json").exists()
    assert (calibration["people"], calibration["pairings"]["across"]["stranger_pairs"]) == (20, 60 * 57)
    gallery = gallery_class(model)
    gallery.add(sorted((tmp_path / "infrared").iterdir())[:50])
    for modality in ("visible", "infrared"):
        queries = sorted((tmp_path / modality).iterdir())[50:]
        with caplog.at_level(logging.INFO, "hos_jax"):
            results = gallery.search(queries, threshold=calibration)
        assert np.mean([bool(result.matches) for result in results]) <= RATE
        for result, unfiltered in zip(results, gallery.search(queries, top=1, threshold=None), strict=True):
            assert (result.matches or result.rejected)[0].similarity == pytest.approx(unfiltered.matches[0].similarity)
    assert f"among {len(gallery)} entries" in caplog.text
    assert "%" in caplog.text.partition("Miss rate: ")[2]
    (result,) = gallery.search(
        {"present": sorted((tmp_path / "infrared/5000").iterdir())[: 150 // len(gallery)]}, threshold=calibration
    )
    assert result.matches[0].identity == "5000"


def test_command_stores_calibration_that_searches_apply(run, unseen_dataset, tmp_path, capsys):
    directory = shutil.copytree(run, tmp_path / "run")
    calibrate.main([f"--model={directory}", f"--data={unseen_dataset}", "--false_accept_rate=0.05"])
    output = capsys.readouterr().out
    assert "On 20 people, at a false-accept rate of 0.05 for each query" in output
    assert "visible tracklet to infrared tracklet" in output
    assert str(unseen_dataset) not in (directory / "calibration.json").read_text()
    model, query, thresholds = hos_jax.load(directory), unseen_dataset / "visible/1000/0.jpg", []
    gallery = hos_jax.Gallery(model)
    for inputs in ("infrared/1001", "infrared"):
        gallery.add(unseen_dataset / inputs)
        thresholds.append(gallery.search(query)[0].thresholds["infrared"].similarity)
    assert thresholds[0] < thresholds[1]
    assert len(gallery.search(query, threshold=None)[0].matches) == 10
    with pytest.raises(InputError, match="other weights"):
        hos_jax.Gallery(perturb_weights(model)).search(unseen_dataset)


def test_calibration_refuses_training_identities_and_too_little_data(model, people, unseen_dataset, tmp_path):
    for modality in ("Visible", "Thermal"):
        shutil.copytree(people / modality, tmp_path / "own" / modality)
    rows = [f"{path},x{path.parent.name},{path.parts[-3]},val" for path in tmp_path.glob("own/*/*/*.jpg")]
    (tmp_path / "renamed.csv").write_text("\n".join(["path,identity,modality,split", *rows]))
    rows = [f"{path},{path.parent.name},{path.parts[-3]}" for path in unseen_dataset.glob("*/100?/*.jpg")]
    (tmp_path / "few.csv").write_text("\n".join(["path,identity,modality", *rows]).replace(",1000,", ",-1,"))
    for data, rate, cause in [
        (None, 0.1, "no validation people"),
        (tmp_path / "own", 0.1, "no validation people"),
        (tmp_path / "renamed.csv", 0.1, "among this model's training"),
        (tmp_path / "few.csv", 0.1, "at least 10 identities in each modality; got 9"),
        (unseen_dataset, 1e-5, "needs at least 100,000 pairs"),
        (unseen_dataset, 5, "between 0 and 1"),
    ]:
        with pytest.raises(InputError, match=cause):
            hos_jax.calibrate_threshold(model, data, rate)
    assert not (model.directory / "calibration.json").exists()


def sample_labelled_sets(rng, identity_count):
    centers = rng.normal(size=(identity_count, 32))
    sets = [*sample_frames(rng, centers, 2), *sample_frames(rng, centers, 2)]
    infrared = [False] * identity_count + [True] * identity_count
    return LabelledSets(sets, list(map(str, range(identity_count))) * 2, infrared, [""] * len(sets))


@pytest.mark.parametrize(("identity_count", "expected_rate"), [(12, 0.077), (19, 0.05), (99, 0.01), (150, 0.01)])
def test_default_rate_is_one_that_identities_support(identity_count, expected_rate, caplog):
    calibration = fit_calibration(sample_labelled_sets(np.random.default_rng(0), identity_count), None, "", True)
    assert calibration["false_accept_rate"] == expected_rate
    assert ("needs 99 people" in caplog.text) == (identity_count < 99)


def test_requested_rate_below_what_identities_support_is_extrapolated_with_a_warning(caplog):
    labelled = sample_labelled_sets(np.random.default_rng(0), 20)
    strict, default = (fit_calibration(labelled, rate, "", True) for rate in (0.01, None))
    assert "0.01 needs 99 people to confirm it, and 20 people support 0.048. The thresholds are extrap" in caplog.text
    thresholds = [calibration.compute_threshold(Pairing(False, True), 100) for calibration in (strict, default)]
    assert thresholds[0].similarity > thresholds[1].similarity


def test_search_with_extrapolated_calibration_warns_and_states_its_miss_rate(model, unseen_dataset, caplog):
    calibration = hos_jax.calibrate_threshold(model, unseen_dataset, 0.01, save=False)
    gallery = hos_jax.Gallery(model)
    gallery.add(unseen_dataset / "infrared")
    caplog.clear()
    with caplog.at_level(logging.INFO, "hos_jax"):
        gallery.search(min((unseen_dataset / "visible").iterdir()), threshold=calibration)
    assert "20 people cannot support its false-accept rate of 0.01" in caplog.text
    assert "%" in caplog.text.partition("Miss rate: ")[2]


def test_repeated_images_do_not_count_as_independent_samples():
    similarities, identities = np.random.default_rng(0).normal(0.3, 0.1, (20, 20)), np.arange(20)
    exponents = []
    for count in (1, 10):
        repeated, labels = similarities.repeat(count, 0).repeat(count, 1), identities.repeat(count)
        exponents.append(fit_score_model(repeated, labels, labels, np.zeros(repeated.shape, bool)).tail_exponent)
    assert exponents[1] == pytest.approx(exponents[0], rel=0.01)


def test_rate_holds_for_most_calibrations_on_few_identities():
    rng, rates = np.random.default_rng(3), []
    for _ in range(60):
        calibration = fit_calibration(sample_labelled_sets(rng, 12), RATE, "", True)
        queries, gallery = (normalize(sample_frames(rng, rng.normal(size=(n, 32)), 2).sum(1)) for n in (300, 12))
        threshold = calibration.compute_threshold(Pairing(False, True, True, True), 12, (2, 2))
        rates.append(np.mean((queries @ gallery.T).max(1) >= threshold.similarity))
    assert np.mean(np.array(rates) <= RATE) >= 0.9
