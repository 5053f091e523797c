import jax
import numpy as np
import pytest

from hos_jax import InputError
from hos_jax.config import AugmentConfig
from hos_jax.data.augment import ERASED, create_training_views, normalize_pixels, stretch_contrast
from hos_jax.data.sampler import Sampler
from hos_jax.data.table import ImageTable, Row

TABLE = ImageTable.from_rows(
    Row(f"{person}/{infrared}/{number}", str(person), "", infrared, "train" if person < 6 else "test")
    for number in range(5)
    for person in range(8)
    for infrared in (False, True)
    if number <= person  # person 0 has one image
)
views = jax.jit(create_training_views, static_argnums=3)


@pytest.mark.parametrize(("people", "images_per_identity"), [(3, 6), (2, 5)])
def test_batches_hold_p_identities_with_k_images(people, images_per_identity):
    sampler, sampled_indices = Sampler(TABLE, people, images_per_identity, 0), set()
    for step in range(60):
        batch = sampler(step)
        assert np.unique(batch.labels, return_counts=True)[1].tolist() == [images_per_identity] * people
        assert (batch.labels.reshape(people, images_per_identity) == batch.labels[::images_per_identity, None]).all()
        for indices, infrared in ((batch.visible, False), (batch.infrared, True)):
            assert (TABLE.identity[indices] == sampler.identities[batch.labels]).all()
            assert (TABLE.infrared[indices] == infrared).all()
            sampled_indices.update(indices)
    assert sampled_indices == set(TABLE.get_indices("train"))


def test_a_batch_depends_on_seed_and_step_alone():
    used = Sampler(TABLE, 3, 2, 0)
    earlier = used(6)
    np.testing.assert_equal(used(7), Sampler(TABLE, 3, 2, 0)(7))
    assert (earlier.seeds != used(7).seeds).all()
    assert (Sampler(TABLE, 3, 2, 1)(7).seeds != used(7).seeds).all()
    with pytest.raises(InputError, match="only 6 training people"):
        Sampler(TABLE, 8, 2, 0)


def create_seeds(count):
    return np.random.default_rng(0).integers(0, 2**32, (count, 2), np.uint32)


def test_channel_mixes_and_erasing_have_their_stated_probabilities():
    images = np.broadcast_to(np.uint8([200, 30, 90]), (2000, 32, 16, 3))
    visible, channel, infrared = np.asarray(views(images, images, create_seeds(2000), AugmentConfig(padding=0)))
    erased = np.isclose(visible, ERASED).all(-1).mean((1, 2))
    assert (erased > 0).mean() == pytest.approx(0.5, abs=0.04)
    assert 0.01 < erased[erased > 0].min() < erased.max() < 0.45
    assert np.ptp(channel, axis=-1).max() == 0
    corners = infrared[:, 0, 0]
    copied = [np.isclose(corners, value).all(-1).mean() for value in normalize_pixels(images[0, 0, 0])]
    assert copied == pytest.approx([0.25] * 3, abs=0.03)
    assert (np.ptp(corners, axis=-1) > 1e-5).mean() == pytest.approx(1 / 8, abs=0.03)


def test_crops_and_flips_cover_their_range_and_depend_on_the_row_alone():
    images, config = np.zeros((600, 16, 16, 3), np.uint8), AugmentConfig(padding=2, erase=0)
    images[:, 8, 3] = 255
    batch_views = np.asarray(views(images, images, create_seeds(600), config))
    positions = {divmod(int(spot), 16) for spot in batch_views[0, ..., 0].reshape(600, -1).argmax(1)}
    assert positions == {(y, x) for y in range(6, 11) for x in (*range(1, 6), *range(10, 15))}
    np.testing.assert_array_equal(views(images[:3], images[:3], create_seeds(600)[5:8], config), batch_views[:, 5:8])


def test_stretch_contrast_is_invariant_to_gain_and_offset():
    night = np.random.default_rng(0).integers(0, 25, (1, 16, 8, 3), np.uint8)
    np.testing.assert_allclose(
        stretch_contrast(night).astype(int), stretch_contrast(night * 8 + 20).astype(int), atol=8
    )
    assert np.ptp(stretch_contrast(night * 0)) == 0
