"""Reads a user's sets from an .npz file, a CSV file of points, a manifest or directories of images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ish_jax.data.image_sets import ImageRecord, is_manifest, list_directory_images, list_manifest_images
from ish_jax.data.point_tables import read_point_table
from ish_jax.data.validation import check_sets, find_column_order
from ish_jax.io.archive import parse_arrays, read_file_bytes
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike
from ish_jax.io.manifest import DISTRACTOR_IDENTITY, FileSource
from ish_jax.io.text import parse_name

if TYPE_CHECKING:
    from ish_jax.encoders.images import ImageEncoder


@dataclass(frozen=True)
class SetCollection:
    """Sets in the order of their first point.

    Attributes:
        sets: (n_i, d) arrays.
        ids: The id of each set.
        labels: The label of each set, or "" if it has none.
        root: The absolute path of the file or directory that the ids are relative to.
        thumbnails: The middle image of each set, if the points were computed from images.
        columns: The names of the dimensions, if a CSV file gave them.
    """

    sets: list[np.ndarray]
    ids: list[str]
    labels: list[str]
    root: Path
    thumbnails: list[FileSource] | None = None
    columns: list[str] | None = None

    def get_training_labels(self) -> list[str]:
        """Returns `labels`. Raises `InputError` if one is missing, or is -1 and the others are not all +1."""
        if "" in self.labels:
            raise InputError(
                f"Set {self.ids[self.labels.index('')]!r} has no label. Give every set one, in a 'label' column or "
                "array, or by the directory layout LABEL/SET/IMAGE or LABEL/IMAGE."
            )
        if DISTRACTOR_IDENTITY in self.labels and not set(self.labels) <= {DISTRACTOR_IDENTITY, "1", "+1"}:
            raise InputError(
                f"Set {self.ids[self.labels.index(DISTRACTOR_IDENTITY)]!r} has the label -1, which usually means "
                "unknown. Remove those sets, or rename the class."
            )
        return self.labels


def _group_points(path: Path, points: np.ndarray, set_ids: Sequence[str], labels: Sequence[str]) -> SetCollection:
    """Groups (points, d) `points` into sets. `set_ids` and `labels` have one entry per point."""
    indices_by_id: dict[str, list[int]] = {}
    for index, set_id in enumerate(set_ids):
        indices_by_id.setdefault(set_id, []).append(index)
    if len(indices_by_id.get(DISTRACTOR_IDENTITY, ())) > 1:
        raise InputError(f"{path}: the set id -1 usually means unknown. Remove those points, or give them set ids.")
    sets, set_labels = [], []
    for set_id, indices in indices_by_id.items():
        distinct_labels = sorted({labels[index] for index in indices} - {""})
        if len(distinct_labels) > 1:
            raise InputError(f"{path}: set {set_id!r} has more than one label: {distinct_labels[:2]}.")
        is_contiguous = indices[-1] - indices[0] == len(indices) - 1
        sets.append(points[indices[0] : indices[-1] + 1] if is_contiguous else points[indices])
        set_labels.append(distinct_labels[0] if distinct_labels else "")
    ids = list(indices_by_id)
    return SetCollection(check_sets(sets, prefix=f"{path}: set", ids=ids)[0], ids, set_labels, path.resolve())


def _read_npz(path: Path) -> SetCollection:
    arrays = parse_arrays(read_file_bytes(path), str(path))
    points = arrays.get("points", np.empty(0))
    if not (points.ndim == 3 or (points.ndim == 2 and "set" in arrays)) or not points.size:
        shapes = {name: array.shape for name, array in list(arrays.items())[:5]}
        raise InputError(
            f"{path} needs 'points' of shape (points, d) with a 'set' id for each, or of shape (sets, points, d). "
            f"It holds {shapes}."
        )

    def read_names(key: str) -> list[str]:
        values = arrays[key]
        if values.shape != points.shape[:1]:
            raise InputError(f"{path}: {key!r} has shape {values.shape}, but 'points' needs {points.shape[:1]}.")
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError(f"{path}: {key!r} holds NaN or infinity.")
        if values.dtype.kind == "f" and np.all(values == values.round()):
            values = values.astype(np.int64)
        distinct_values, inverse = np.unique(values, return_inverse=True)
        if values.dtype.kind == "S":
            distinct_values = np.strings.decode(distinct_values, "utf-8", "backslashreplace")
        names = [parse_name(name, f"{path}: the {key}") for name in distinct_values.astype(str).tolist()]
        return [names[index] for index in inverse.tolist()]

    set_ids = read_names("set") if "set" in arrays else list(map(str, range(len(points))))
    labels = read_names("label") if "label" in arrays else [""] * len(points)
    if points.ndim == 3:
        set_ids, labels = (np.repeat(names, points.shape[1]).tolist() for names in (set_ids, labels))
        points = points.reshape(-1, points.shape[2])
    return _group_points(path, points, set_ids, labels)


def _encode_images(records: Sequence[ImageRecord], root: Path, features: "str | ImageEncoder") -> SetCollection:
    from ish_jax.encoders.images import image_features

    sources, set_ids, labels = zip(*records, strict=True)
    # Grouping the image indices first reports an invalid set before the slow encoding.
    groups = _group_points(root, np.arange(len(records))[:, None], set_ids, labels)
    points = image_features(sources, features)
    thumbnails = [sources[indices[len(indices) // 2, 0]] for indices in groups.sets]
    return replace(groups, sets=[points[indices[:, 0]] for indices in groups.sets], thumbnails=thumbnails)


def read_sets(
    path: PathLike,
    features: "str | ImageEncoder" = "gist",
    columns: Sequence[str] | None = None,
    *,
    split: str | None = None,
) -> SetCollection:
    """Reads sets in any layout that docs/ish-commands.md lists.

    Args:
        path: An .npz or CSV file of points, a manifest of images, a directory of images, or one image.
        features: The encoder of images, as for `image_features`.
        columns: The order in which to return a CSV file's dimensions. The default is the file's.
        split: The only rows to read of a manifest that has a `split` column, such as "train".

    Returns:
        The sets, with their ids and labels as strings.

    Raises:
        InputError: If the input is invalid or ambiguous. The message names the file and the line or set.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".npz":
        return _read_npz(path)
    if suffix not in (".csv", ".tsv", ".txt"):
        return _encode_images(*list_directory_images(path), features)
    if is_manifest(path):
        return _encode_images(list_manifest_images(path, split), path, features)
    table = read_point_table(path)
    columns, points = list(columns or table.columns), table.points
    if columns != table.columns:
        points = points[:, find_column_order(table.columns, columns, str(path))]
    return replace(_group_points(path, points, table.set_ids, table.labels), columns=columns)
