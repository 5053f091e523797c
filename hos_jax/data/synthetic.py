"""Synthetic datasets: the demo's, which is rendered once into the cache, and further identities to search."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from hos_jax.data.drawing import draw_person, sample_person
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike, get_cache_directory

_RENDERER_VERSION = 1
_MARKER_FILE = "SYNTHETIC.txt"  # The demo writes it last, so it also shows that the dataset is complete.
_MARKER_TEXT = "These people are synthetic: hos_jax drew them.\n"
_DEMO_IDENTITY_COUNTS = {"train": 200, "test": 100}
_DEMO_IMAGES_PER_MODALITY = 4


def ensure_demo_dataset() -> Path:
    """Returns the directory of the demo's dataset in the cache, and renders it if it is not complete."""
    root = get_cache_directory("synthetic") / f"people-{_RENDERER_VERSION}"
    with FileLock(f"{root}.lock"):
        if not is_synthetic(root):
            write_synthetic_dataset(root, _DEMO_IDENTITY_COUNTS, _DEMO_IMAGES_PER_MODALITY)
    return root


def is_synthetic(root: Path) -> bool:
    """Returns whether hos_jax rendered the dataset in the directory `root`."""
    return (root / _MARKER_FILE).exists()


def write_synthetic_dataset(root: Path, identity_counts: dict[str, int], images_per_modality: int) -> None:
    """Renders a dataset in RegDB's layout, with one trial.

    Args:
        root: The output directory.
        identity_counts: The number of identities in "train" and in "test".
        images_per_modality: The number of images of each identity in each modality.
    """
    splits = [split for split, count in identity_counts.items() for _ in range(count)]
    lines_by_file: dict[str, list[str]] = {}
    images = _write_images(root, range(len(splits)), images_per_modality, ("Visible", "Thermal"))
    for identity, modality, path in images:
        lines_by_file.setdefault(f"{splits[identity]}_{modality.lower()}_1.txt", []).append(f"{path} {identity}\n")
    (root / "idx").mkdir(exist_ok=True)
    for name, lines in lines_by_file.items():
        (root / "idx" / name).write_text("".join(lines))
    (root / _MARKER_FILE).write_text(_MARKER_TEXT)


def draw_people(folder: PathLike, people: int = 50, frames: int = 4, first: int = 1000) -> None:
    """Renders identities that are not in the demo's dataset, as `<modality>/<identity>/<frame>.jpg`.

    Args:
        folder: A new or empty directory, or one that this function wrote.
        people: The number of identities.
        frames: The number of images of each identity in each modality.
        first: The number of the first identity. The number determines the appearance, and the demo uses 0 to 299.

    Raises:
        InputError: If a count is out of range, or `folder` holds other files.
    """
    root, demo_count = Path(folder).expanduser(), sum(_DEMO_IDENTITY_COUNTS.values())
    if people < 1 or frames < 1 or first < demo_count:
        raise InputError(
            f"people and frames must be at least 1, and first at least {demo_count}, which follows the demo's "
            f"identities; got people={people}, frames={frames}, first={first}."
        )
    if root.exists() and any(root.iterdir()) and not is_synthetic(root):
        raise InputError(f"{root} is not empty. Pass a new directory.")
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARKER_FILE).write_text(_MARKER_TEXT)
    _write_images(root, range(first, first + people), frames, ("visible", "infrared"))


def _write_images(
    root: Path, identities: range, images_per_modality: int, modality_names: tuple[str, str]
) -> list[tuple[int, str, str]]:
    """Returns the identity, modality name and relative path of each image that it writes."""
    images = []
    for identity in tqdm(identities, "Drawing synthetic people", unit="identity", delay=1):
        rng = np.random.default_rng([_RENDERER_VERSION, identity])
        person = sample_person(rng)
        for modality, infrared in zip(modality_names, (False, True), strict=True):
            (root / modality / f"{identity:04d}").mkdir(parents=True, exist_ok=True)
            for frame in range(images_per_modality):
                path = f"{modality}/{identity:04d}/{frame}.jpg"
                draw_person(person, infrared, rng).save(root / path, quality=92)
                images.append((identity, modality, path))
    return images
