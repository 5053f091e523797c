import os

import pytest
from PIL import Image

from ish_jax.io.discovery import discover_images, find_image_files
from ish_jax.io.errors import InputError


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return sorted(str(root / name) for name in names)


def test_images_are_listed_and_system_files_are_not(tmp_path):
    images = create_files(tmp_path, "b.JPG", "deep/a.png", "c.jfif", "d.jpe", "e.avif", "f.HEIC", "frame.001")
    Image.new("L", (4, 4)).save(tmp_path / "frame.001", "PNG")
    ignored = create_files(tmp_path, "labels.txt", "LICENSE")
    create_files(tmp_path, "Thumbs.db", ".DS_Store", "._x.jpg", "__MACOSX/c.jpg", ".trash/d.jpg", "@eaDir/b.jpg")
    assert discover_images(tmp_path) == (images, [], ignored)


def test_each_file_is_listed_once_under_its_own_path(tmp_path):
    root = tmp_path / "gallery"
    images = create_files(root, "z/1.jpg")
    create_files(tmp_path, "outside/2.jpg", "sibling/3.jpg")
    links = {"a": "z", "latest.jpg": "z/1.jpg", "z/up": "..", "z/above": "../..", "linked": "../outside"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert find_image_files(root) == [str(root / "linked/2.jpg"), *images]
    assert str(root / "latest.jpg") in discover_images(root, deduplicate_files=False).images


def test_unusable_entries_are_reported(tmp_path, monkeypatch):
    images = create_files(tmp_path, "good.jpg")
    create_files(tmp_path, "clip.mp4", "locked/a.jpg")
    os.mkfifo(tmp_path / "live.jpg")
    (tmp_path / "broken\x1b").symlink_to("missing")
    scandir = os.scandir

    def deny_locked_directory(path):  # File modes do not restrict root.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_locked_directory)
    discovery = discover_images(tmp_path)
    assert discovery.images == images
    assert [line.removeprefix(f"{tmp_path}/").partition(";")[0] for line in discovery.problems] == [
        r"broken\x1b: broken symbolic link",
        "clip.mp4: .mp4 files are not supported",
        "live.jpg: not a regular file",
        "locked: Permission denied",
    ]
    with pytest.raises(InputError, match=r"live\.jpg"):
        find_image_files(tmp_path)
