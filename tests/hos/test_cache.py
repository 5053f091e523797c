import os
import shutil

import numpy as np
import pytest
from PIL import Image

from hos_jax import InputError
from hos_jax.data.cache import ImageCache
from ish_jax.io import images
from tests.damage import damage_bytes


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOS_JAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def decoded_names(monkeypatch):
    """The file name of each image that is decoded for the cache."""
    names, decode = [], images.decode

    def record_decode(source, height, width):
        names.append(os.path.basename(source))
        return decode(source, height, width)

    monkeypatch.setattr(images, "decode", record_decode)
    return names


def write_images(directory, *levels):
    directory.mkdir(parents=True, exist_ok=True)
    for level in levels:
        Image.new("L", (4, 8), level).save(directory / f"{level}.bmp")
    return [str(directory / f"{level}.bmp") for level in levels]


def read_levels(paths, height=8, width=4):
    return ImageCache(paths, height, width)[np.arange(len(paths))].mean((1, 2, 3)).tolist()


def list_cached_levels(cache_directory):
    return sorted({level for file in cache_directory.rglob("*.u8") for level in file.read_bytes()})


def test_all_unreadable_files_are_named_in_one_error(tmp_path):
    (good,) = write_images(tmp_path, 10)
    (tmp_path / "truncated.bmp").write_bytes((tmp_path / "10.bmp").read_bytes()[:-10])
    (tmp_path / "text.png").write_text("hello")
    with pytest.raises(InputError) as error:
        read_levels([good, *(str(tmp_path / name) for name in ("truncated.bmp", "text.png", "missing.png"))])
    for cause in ["3 of", "truncated.bmp: image file is trunc", "text.png: not an image", "missing.png: No such"]:
        assert cause in str(error.value)


def test_only_new_images_are_decoded(tmp_path, decoded_names):
    paths = write_images(tmp_path / "data", 20, 10)
    first_cache = ImageCache(paths, 8, 4)
    decoded_names.clear()
    assert read_levels(paths[1:]) == [10]
    assert read_levels(write_images(tmp_path / "data", 15) + paths) == [15, 20, 10]
    assert decoded_names == ["15.bmp"]
    assert first_cache[0].mean() == 20


def test_metadata_change_keeps_the_pixel_file(tmp_path, decoded_names, cache_directory):
    paths = write_images(tmp_path / "data", 10, 20)
    read_levels(paths)
    pixel_files = list(cache_directory.rglob("*.u8"))
    for path in paths:
        os.utime(path, (1, 1))
    assert read_levels(paths[:1]) == [10]
    assert (len(decoded_names), list(cache_directory.rglob("*.u8"))) == (2, pixel_files)


def test_replaced_file_with_same_size_and_mtime_is_decoded_again(tmp_path):
    paths = write_images(tmp_path / "data", 10)
    read_levels(paths)
    status = os.stat(paths[0])
    while os.stat(paths[0]).st_ctime_ns == status.st_ctime_ns:  # Timestamps advance once per clock tick.
        Image.new("L", (4, 8), 30).save(paths[0])
        os.utime(paths[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read_levels(paths) == [30]


def test_deleted_images_are_removed_at_every_size(tmp_path, cache_directory):
    paths = write_images(tmp_path / "data", 10, 20, 30)
    mapped_cache = ImageCache(paths, 8, 4)
    read_levels(paths, 16, 8)
    os.remove(paths.pop(0))
    assert read_levels(paths) == [20, 30]
    assert list_cached_levels(cache_directory) == [20, 30]
    assert mapped_cache[2].mean() == 30


def test_deleted_dataset_and_old_format_are_removed(tmp_path, cache_directory):
    read_levels(write_images(tmp_path / "old", 10))
    (cache_directory / "images/0123-4567.u8").write_bytes(b"\5")
    shutil.rmtree(tmp_path / "old")
    read_levels(write_images(tmp_path / "new", 20))
    assert list_cached_levels(cache_directory) == [20]


@pytest.mark.parametrize("pattern", ["*.u8", "8x4.index", "sources.index"])
def test_truncated_cache_file_is_rebuilt(pattern, tmp_path, cache_directory):
    paths = write_images(tmp_path / "data", 10, 20)
    read_levels(paths)
    os.truncate(next(cache_directory.rglob(pattern)), 30)
    assert read_levels(paths) == [10, 20]


@pytest.mark.parametrize("pattern", ["*.u8", "8x4.index", "sources.index"])
def test_randomly_damaged_cache_gives_original_pixels_and_drops_deleted_image(pattern, tmp_path, cache_directory):
    rng = np.random.default_rng(0)
    for _ in range(10):
        paths = write_images(tmp_path / "data", 10, 20, 30)
        read_levels(paths)
        file = next(cache_directory.rglob(pattern))
        file.write_bytes(damage_bytes(file.read_bytes(), rng))
        os.remove(paths.pop())
        assert read_levels(paths) == [10, 20]
        assert [file.stat().st_size for file in cache_directory.rglob("*.u8")] == [2 * 8 * 4 * 3]
