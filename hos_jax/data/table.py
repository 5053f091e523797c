"""The image table that every layout is read into, and the protocols that score a model on it."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from ish_jax.io.errors import InputError
from ish_jax.io.manifest import DISTRACTOR_IDENTITY, FileSource

_VISIBLE_NAMES = ("visible", "rgb", "vis")
_INFRARED_NAMES = ("infrared", "ir", "nir", "thermal")


def is_modality(name: str) -> bool:
    """Returns whether `name` is an accepted name of either modality, in any letter case."""
    return name.strip().lower() in _VISIBLE_NAMES + _INFRARED_NAMES


def is_infrared(modality: str) -> bool:
    """Returns whether `modality` names the infrared modality. Raises InputError if it names neither modality."""
    if not is_modality(modality):
        raise InputError(f"Unknown modality {modality!r}. Use one of {', '.join(_VISIBLE_NAMES + _INFRARED_NAMES)}.")
    return modality.strip().lower() in _INFRARED_NAMES


def get_modality_name(infrared: bool) -> str:
    """Returns "infrared" or "visible"."""
    return "infrared" if infrared else "visible"


class Row(NamedTuple):
    """One image. `split` is "train", "validation", "test" or "unused", or "" until a split is assigned.

    `time` is the frame number or time in `video`, as the manifest gives it.
    """

    path: FileSource
    identity: str
    camera: str
    infrared: bool
    split: str
    track: str = ""
    video: str = ""
    time: str = ""


@dataclasses.dataclass(frozen=True)
class ImageTable:
    """The fields of `Row` as columns, each of shape (images,). `path` holds an `ImageCrop` for a row with a box."""

    path: np.ndarray
    identity: np.ndarray
    camera: np.ndarray
    infrared: np.ndarray
    split: np.ndarray
    track: np.ndarray
    video: np.ndarray
    time: np.ndarray

    @classmethod
    def from_rows(cls, rows: Iterable[Row]) -> Self:
        """Creates a table from `rows`, in their order. Raises InputError if there are none."""
        columns = list(zip(*rows, strict=True))
        if not columns:
            raise InputError("The dataset lists no images.")
        path, identity, camera, infrared, *others = columns
        labels = map(np.array, (identity, camera, infrared))
        return cls(np.array(path, object), *labels, *(np.array(column, object) for column in others))

    def __len__(self) -> int:
        return len(self.path)

    def get_indices(self, split: str, infrared: bool | None = None) -> np.ndarray:
        """Returns the ascending row indices of `split`, in one modality or, by default, in both."""
        mask = self.split == split
        return np.flatnonzero(mask if infrared is None else mask & (self.infrared == infrared))

    def get_identities(self, split: str, infrared: bool | None = None) -> np.ndarray:
        """Returns the sorted identities of the rows that `get_indices` selects, without `DISTRACTOR_IDENTITY`."""
        identities = np.unique(self.identity[self.get_indices(split, infrared)])
        return identities[identities != DISTRACTOR_IDENTITY]

    def get_paired_identities(self, split: str) -> np.ndarray:
        """Returns the sorted identities of `split` that have images in both modalities."""
        return np.intersect1d(self.get_identities(split, False), self.get_identities(split, True))

    def with_split(self, indices: np.ndarray, split: str) -> Self:
        """Returns a copy in which the rows at `indices` (integers or a boolean mask) belong to `split`."""
        column = self.split.copy()
        column[indices] = split
        return dataclasses.replace(self, split=column)

    def select_rows(self, indices: np.ndarray) -> Self:
        """Returns the table of the rows at `indices`."""
        return type(self)(*(getattr(self, field.name)[indices] for field in dataclasses.fields(self)))


class EvaluationProtocol(NamedTuple):
    """A set of queries and the galleries that they search. The score is the mean over the galleries.

    Attributes:
        name: The label in score tables.
        protocol: The camera and CMC rules, as in `hos_jax.score`.
        queries: Row indices of shape (queries,).
        galleries: Row indices of shape (gallery images,) for each gallery.
        tracklets: For a video benchmark, the row indices of each tracklet's frames, of shape (tracklets, frames). A
            query or gallery entry is then a tracklet's first frame, and stands for the mean embedding of its frames.
    """

    name: str
    protocol: str
    queries: np.ndarray
    galleries: list[np.ndarray]
    tracklets: np.ndarray | None = None


class Dataset(NamedTuple):
    """An opened dataset.

    Attributes:
        root: The absolute path or bucket URL.
        layout: The layout whose scoring rules apply. For a TFDS dataset, the one that it was prepared from.
        table: The images.
        protocols: The protocols of the test split.
        synthetic: Whether hos_jax drew the images.
        needs_linking: Whether the manifest has tracks without an identity. Such a dataset may have no protocols.
    """

    root: str
    layout: str
    table: ImageTable
    protocols: list[EvaluationProtocol]
    synthetic: bool
    needs_linking: bool = False


def create_bidirectional_protocols(
    table: ImageTable, split: str = "test", protocol: str = "regdb"
) -> list[EvaluationProtocol]:
    """Returns two protocols, in which all images of `split` in one modality query all of those in the other."""
    visible, infrared = table.get_indices(split, False), table.get_indices(split, True)
    return [
        EvaluationProtocol("visible to infrared", protocol, visible, [infrared]),
        EvaluationProtocol("infrared to visible", protocol, infrared, [visible]),
    ]


def compute_valid_gallery_mask(
    query_camera: np.ndarray, gallery_cameras: np.ndarray, same_identity: np.ndarray | bool, protocol: str
) -> np.ndarray:
    """Applies a protocol's camera rule. The three array arguments broadcast together.

    Args:
        query_camera: The camera of the query or queries.
        gallery_cameras: The cameras of the gallery images.
        same_identity: Whether a gallery image has the query's identity.
        protocol: "sysu" hides camera 2 from camera 3, "llcm" and "vcm" hide the query's identity on the query's
            camera, and "regdb" hides nothing.

    Returns:
        A boolean mask that is True for the gallery images that a query is ranked against.
    """
    if protocol == "sysu":
        return ~((query_camera.astype(int) == 3) & (gallery_cameras.astype(int) == 2))
    return ~((query_camera == gallery_cameras) & same_identity & (protocol in ("llcm", "vcm")))


def has_valid_match(table: ImageTable, protocol: EvaluationProtocol) -> bool:
    """Returns whether any query of `protocol` has a match in the first gallery that the camera rule allows."""
    queries, gallery = protocol.queries, protocol.galleries[0]
    shared_identities: np.ndarray = np.intersect1d(table.identity[queries], table.identity[gallery])
    for identity in shared_identities.tolist():
        query_indices: np.ndarray = queries[table.identity[queries] == identity]
        gallery_indices: np.ndarray = gallery[table.identity[gallery] == identity]
        query_cameras: np.ndarray = np.unique(table.camera[query_indices])
        gallery_cameras: np.ndarray = np.unique(table.camera[gallery_indices])
        valid = compute_valid_gallery_mask(query_cameras[:, None], gallery_cameras, True, protocol.protocol)
        if identity != DISTRACTOR_IDENTITY and valid.any():
            return True
    return False
