"""Files as thermal cameras write them give the embedding, and the features, of the clean picture."""

import numpy as np
import pytest

import hos_jax
from ish_jax import image_features
from ish_jax.io.images import load_image
from tests.hos.support import ROOT

FILES = ROOT / "tests/io/files"


@pytest.mark.parametrize("encoder", ["trained", "pretrained", "gist", "dct"])
def test_thermal_files_are_within_a_tenth_of_the_distance_to_another_identity(encoder, unseen_dataset, request):
    files = sorted((FILES / "thermal").iterdir())
    images = [FILES / "thermal/clean.png", *files, *sorted(unseen_dataset.glob("infrared/100[0-6]/0.jpg"))]
    if encoder == "trained":
        vectors = request.getfixturevalue("model").embed(images, "infrared")
    elif encoder == "pretrained":
        vectors = hos_jax.load(request.getfixturevalue("default_model_directory")).embed(images, "infrared")
    else:
        vectors = image_features(images, encoder)
    distances = np.linalg.norm(vectors[1:] - vectors[0], axis=1)
    fractions = distances[: len(files)] / np.median(distances[len(files) :])
    assert {file.name: fraction for file, fraction in zip(files, fractions, strict=True) if fraction > 0.1} == {}


def test_files_that_differ_only_in_alpha_give_the_features_of_their_composites():
    files = sorted(FILES.glob("containers/alpha_*.png"))
    features = image_features(files)
    np.testing.assert_allclose(features, image_features([np.asarray(load_image(file)) for file in files]), atol=1e-6)
    assert np.linalg.norm(features[0] - features[1]) > 0.05 * np.linalg.norm(features[0]) > 0
