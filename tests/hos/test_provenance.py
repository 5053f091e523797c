"""Splits of unsplit data, and the detection of overlap between training and test data."""

import hashlib
import shutil

import numpy as np
import pytest
from PIL import Image

from hos_jax import InputError
from hos_jax.config import DataConfig
from hos_jax.data.cache import ImageCache
from hos_jax.data.dataset import anonymize_provenance, open_dataset, open_evaluation_dataset
from hos_jax.data.provenance import Provenance, compute_provenance

# What model format 1 computed for `write_dataset(root, range(12))` with the default DataConfig.
FORMAT1_DIGEST = "8ffb0aa3292d49de"
FORMAT1_TEST_IDENTITIES = ["0002", "0004", "0007", "0009"]


def write_dataset(root, identities, seed=0):
    """Writes one BMP of random pixels per identity and modality, so that all files have the same size."""
    for identity in identities:
        for index, modality in enumerate(("visible", "infrared")):
            directory = root / modality / f"{identity:04d}"
            directory.mkdir(parents=True)
            pixels = np.random.default_rng([seed, identity, index]).integers(0, 256, (8, 4, 3), np.uint8)
            Image.fromarray(pixels).save(directory / "0.bmp")
    return DataConfig("custom", str(root))


def write_manifest(root, split_by_identity):
    lines = ["path,identity,modality,split"]
    for path in sorted(root.glob("*/*/*")):
        if path.parent.name in split_by_identity:
            lines.append(f"{path},{path.parent.name},{path.parent.parent.name},{split_by_identity[path.parent.name]}")
    (root / "manifest.csv").write_text("\n".join(lines))
    return DataConfig("custom", str(root / "manifest.csv"))


def get_test_identities(dataset):
    return dataset.table.get_identities("test").tolist()


def create_format1_provenance(root):
    identities = [name for name in (f"{number:04d}" for number in range(12)) if name not in FORMAT1_TEST_IDENTITIES]
    texts = [f"{name}/0.bmp/{(root / 'visible/0000/0.bmp').stat().st_size}" for name in identities] * 2
    hashes = np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), "<u8")
    provenance = Provenance(str(root), tuple(identities), hashes)
    assert provenance.digest == FORMAT1_DIGEST
    return provenance


@pytest.fixture
def config(tmp_path):
    return write_dataset(tmp_path / "data", range(12))


@pytest.fixture
def trained_on(config):
    return compute_provenance(open_dataset(config))


def test_added_identities_do_not_change_existing_splits(tmp_path):
    config = write_dataset(tmp_path, range(40))
    config.validation_share = 0.2
    before = open_dataset(config).table
    write_dataset(tmp_path, range(40, 50))
    after = open_dataset(config).table
    assert set(before.split) == {"train", "validation", "test"}
    assert set(zip(before.path, before.split, strict=True)) < set(zip(after.path, after.split, strict=True))


def test_too_few_identities_error_gives_the_count(tmp_path):
    with pytest.raises(InputError, match=r"Only 2 identities .* at least 4"):
        open_dataset(write_dataset(tmp_path, range(2)))


def test_new_data_with_equal_names_and_sizes_is_scored_whole(trained_on, tmp_path):
    dataset = open_evaluation_dataset(write_dataset(tmp_path / "new", range(12), seed=1), trained_on)
    assert [len(protocol.queries) for protocol in dataset.protocols] == [12, 12]


def test_own_data_is_scored_on_its_test_split_after_a_move(config, trained_on, tmp_path):
    expected = get_test_identities(open_dataset(config))
    assert get_test_identities(open_evaluation_dataset(config, trained_on)) == expected
    moved = DataConfig("custom", str(shutil.move(config.root, tmp_path / "moved")))
    assert get_test_identities(open_evaluation_dataset(moved, trained_on)) == expected
    assert compute_provenance(open_dataset(moved)).digest == trained_on.digest


@pytest.mark.parametrize("name", ["renamed.bmp", "converted.png"])
def test_training_image_under_another_name_and_identity_is_rejected(name, trained_on, tmp_path):
    write_dataset(tmp_path / "new", [100, 101], seed=1)
    with Image.open(tmp_path / "data/visible" / trained_on.identities[0] / "0.bmp") as image:
        image.save(tmp_path / "new/visible/0101" / name)
    with pytest.raises(InputError, match="such as 0101, are among this model's training identities"):
        open_evaluation_dataset(write_manifest(tmp_path / "new", {"0100": "test", "0101": "test"}), trained_on)


def test_image_in_both_splits_is_rejected(tmp_path):
    write_dataset(tmp_path, range(2))
    shutil.copy(tmp_path / "visible/0000/0.bmp", tmp_path / "visible/0001/copy.bmp")
    with pytest.raises(InputError, match=r"both the train and test splits.*0000/0\.bmp and .*0001/copy\.bmp"):
        open_dataset(write_manifest(tmp_path, {"0000": "train", "0001": "test"}))


def test_evaluation_does_not_require_training_images(tmp_path):
    write_dataset(tmp_path, range(2))
    config = write_manifest(tmp_path, {"0000": "train", "0001": "test"})
    trained_on = compute_provenance(open_dataset(config))
    shutil.rmtree(tmp_path / "visible/0000")
    table = open_evaluation_dataset(config, trained_on).table
    assert ImageCache(table.path, 8, 4)[np.arange(len(table))].shape == (2, 8, 4, 3)


def test_digest_depends_on_content(trained_on, tmp_path):
    other = compute_provenance(open_dataset(write_dataset(tmp_path / "other", range(12), seed=1)))
    assert not other.matches_digest(trained_on.digest)


def test_format1_run_resumes_on_its_own_split(config):
    assert get_test_identities(open_dataset(config)) != FORMAT1_TEST_IDENTITIES
    dataset = open_dataset(config, run_digest=FORMAT1_DIGEST)
    provenance = compute_provenance(dataset)
    assert get_test_identities(dataset) == FORMAT1_TEST_IDENTITIES
    assert provenance.matches_digest(FORMAT1_DIGEST)
    assert get_test_identities(open_dataset(config, run_digest=provenance.digest)) == FORMAT1_TEST_IDENTITIES


def test_format1_model_is_scored_and_fine_tuned_on_its_own_split(config, tmp_path):
    trained_on = create_format1_provenance(tmp_path / "data")
    copy = DataConfig("custom", str(shutil.copytree(config.root, tmp_path / "copy")))
    for data in (config, copy):
        assert get_test_identities(open_evaluation_dataset(data, trained_on)) == FORMAT1_TEST_IDENTITIES
        assert get_test_identities(open_dataset(data, trained_on)) == FORMAT1_TEST_IDENTITIES


def test_export_provenance_has_only_content_hashes(config, tmp_path):
    format1 = create_format1_provenance(tmp_path / "data")
    exported = anonymize_provenance(format1, config)
    assert (exported.root, exported.identities, len(exported.image_hashes)) == ("", (), 0)
    assert not np.isin(format1.image_hashes, exported.content_hashes).any()
    assert get_test_identities(open_evaluation_dataset(config, exported)) == FORMAT1_TEST_IDENTITIES


def test_merged_provenance_keeps_starting_identities_seen(config, trained_on, tmp_path):
    own = compute_provenance(open_dataset(write_dataset(tmp_path / "new", range(6), seed=1)))
    merged = Provenance.from_stored(*own.merge(trained_on).to_stored())
    assert merged.digest == own.digest
    write_dataset(tmp_path / "other", [0], seed=2)
    shutil.copy(tmp_path / "other/visible/0000/0.bmp", tmp_path / "data/visible" / trained_on.identities[0])
    assert get_test_identities(open_evaluation_dataset(config, merged)) == get_test_identities(open_dataset(config))


def test_fine_tuning_draws_test_identities_that_the_starting_model_has_not_seen(tmp_path):
    config = write_dataset(tmp_path, range(40))
    trained_on = compute_provenance(open_dataset(config))
    config.split_seed = 1
    assert set(get_test_identities(open_dataset(config))) & set(trained_on.identities)
    assert not set(get_test_identities(open_dataset(config, trained_on))) & set(trained_on.identities)
