"""Records the identities and images that a model was trained on, so that it is never scored on them."""

import hashlib
import os
import unicodedata
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import numpy as np

from hos_jax.data.cache import UNREADABLE_HASH, compute_content_hashes
from hos_jax.data.table import Dataset, ImageTable
from ish_jax.io.errors import InputError
from ish_jax.io.manifest import DISTRACTOR_IDENTITY
from ish_jax.io.text import normalize_name


class Provenance(NamedTuple):
    """The training and validation data of a model.

    Attributes:
        root: The dataset's location.
        identities: The identity names, which mean something only within `root`.
        image_hashes: uint64 hashes of each image's identity, file name and size. Only model format 1 recorded these.
        content_hashes: Sorted uint64 hashes from `compute_content_hashes`.
        content_digest: A digest of the images in order, with their labels and splits. Format 1 has none.
        inherited: The `root` and `identities` of each model that this one was fine-tuned from.
        format1_digest: What format 1 recorded as `digest` for the same data. It is computed and never stored.
    """

    root: str = ""
    identities: tuple[str, ...] = ()
    image_hashes: np.ndarray = np.zeros(0, np.uint64)
    content_hashes: np.ndarray = np.zeros(0, np.uint64)
    content_digest: str = ""
    inherited: tuple[tuple[str, tuple[str, ...]], ...] = ()
    format1_digest: str = ""

    @property
    def digest(self) -> str:
        """Identifies the data of a run, wherever it is located."""
        return self.content_digest or _compute_digest(self.image_hashes.tobytes())

    def matches_digest(self, stored_digest: str) -> bool:
        """Returns whether a run or model of any format that recorded `stored_digest` was trained on this data."""
        return bool(stored_digest) and stored_digest in (self.digest, self.format1_digest)

    def merge(self, other: "Provenance") -> "Provenance":
        """Returns this provenance, with the same digest, with the data of the starting model `other` also seen."""
        ancestors = (*self.inherited, (other.root, other.identities), *other.inherited)
        return self._replace(
            image_hashes=np.union1d(self.image_hashes, other.image_hashes),
            content_hashes=np.union1d(self.content_hashes, other.content_hashes),
            content_digest=self.digest,
            inherited=tuple(dict.fromkeys(ancestor for ancestor in ancestors if ancestor[1])),
        )

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns the entries of a model file's JSON record, and its tensors, that hold this provenance."""
        record = {
            "root": self.root,
            "people": self.identities,
            "content_digest": self.content_digest,
            "inherited": self.inherited,
        }
        return record, {"marks": self.image_hashes, "content_hashes": self.content_hashes}

    @classmethod
    def from_stored(cls, record: dict[str, Any], tensors: MutableMapping[str, Any]) -> "Provenance":
        """Inverts `to_stored` for a model file of any format, and removes the provenance's entries from `tensors`."""
        return cls(
            root=record["root"],
            identities=tuple(record["people"]),
            image_hashes=tensors.pop("marks"),
            content_hashes=tensors.pop("content_hashes", np.zeros(0, np.uint64)),
            content_digest=record.get("content_digest", ""),
            inherited=tuple((root, tuple(identities)) for root, identities in record.get("inherited", ())),
        )


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _compute_format1_hashes(table: ImageTable, indices: np.ndarray, form: Any = "NFC") -> np.ndarray:
    """Hashes as format 1 did, with identities in the Unicode `form`. A crop or missing file has `UNREADABLE_HASH`."""
    hashes = np.full(len(indices), UNREADABLE_HASH, "<u8")
    for position, (path, identity) in enumerate(zip(table.path[indices], table.identity[indices], strict=True)):
        if isinstance(path, str) and os.path.exists(path):
            text = f"{unicodedata.normalize(form, identity)}/{os.path.basename(path)}/{os.path.getsize(path)}"
            digest = hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest()
            hashes[position] = int.from_bytes(digest, "little")
    return hashes


def compute_provenance(dataset: Dataset) -> Provenance:
    """Returns the provenance of a model that is trained on the training and validation splits of `dataset`."""
    table = dataset.table
    indices = np.concatenate([table.get_indices("train"), table.get_indices("validation")])
    hashes = compute_content_hashes(table.path[indices])
    labels = [column[indices].tolist() for column in (table.identity, table.infrared, table.split)]
    return Provenance(
        root=dataset.root,
        identities=tuple(np.union1d(table.get_identities("train"), table.get_identities("validation")).tolist()),
        content_hashes=np.unique(hashes[hashes != UNREADABLE_HASH]),
        content_digest=_compute_digest(ascii([hashes[:, 0].tolist(), *labels]).encode()),
        format1_digest=_compute_digest(_compute_format1_hashes(table, indices).tobytes()),
    )


def compute_format1_mask(trained_on: Provenance, table: ImageTable, indices: np.ndarray) -> np.ndarray:
    """Returns a boolean mask of shape (len(indices),): whether each image is in `trained_on.image_hashes`."""
    mask = np.zeros(len(indices), bool)
    if len(trained_on.image_hashes):
        for form in ("NFC", "NFD"):  # Format 1 did not normalize identities.
            mask |= np.isin(_compute_format1_hashes(table, indices, form), trained_on.image_hashes)
    return mask


def compute_seen_mask(trained_on: Provenance, dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    """Finds the images of identities that a model was trained on.

    An identity is seen if any of its images has the content of a training image, or if the model was trained on that
    name in the same root. Elsewhere a name proves nothing, because two datasets may both have an identity "1".

    Args:
        trained_on: The model's provenance.
        dataset: The dataset. Missing files are ignored.
        indices: The rows to check, of shape (images,).

    Returns:
        A boolean mask of shape (images,). Each distractor image is checked separately.
    """
    table, identities = dataset.table, dataset.table.identity[indices]
    is_distractor = identities == DISTRACTOR_IDENTITY
    seen_names = [
        normalize_name(name)
        for root, names in ((trained_on.root, trained_on.identities), *trained_on.inherited)
        if os.path.realpath(root) == os.path.realpath(dataset.root) and root
        for name in names
    ]
    seen = np.isin(identities, seen_names) & ~is_distractor
    remaining = np.flatnonzero(~seen)
    seen[remaining] = compute_format1_mask(trained_on, table, indices[remaining])
    if len(trained_on.content_hashes):
        hashes = compute_content_hashes(table.path[indices[remaining]])
        seen[remaining] |= np.isin(hashes, trained_on.content_hashes).any(1)
    return seen | np.isin(identities, identities[seen & ~is_distractor])


def find_seen_identities(trained_on: Provenance, dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    """Returns the sorted identities of the rows that `compute_seen_mask` selects."""
    return np.unique(dataset.table.identity[indices][compute_seen_mask(trained_on, dataset, indices)])


def check_unseen(trained_on: Provenance, dataset: Dataset, split: str = "test") -> None:
    """Raises InputError if the model with the provenance `trained_on` has seen any identity of `split`."""
    seen = find_seen_identities(trained_on, dataset, dataset.table.get_indices(split))
    if len(seen):
        raise InputError(
            f"{len(seen)} of the {split} identities, such as {seen[0]}, are among this model's training identities. "
            "Each trial or split requires its own model."
        )
