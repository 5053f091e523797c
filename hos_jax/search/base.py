"""`BaseGallery`: adding, removing and thresholding, which `Gallery` and `TrackletGallery` share."""

import abc
import functools
import logging
import numbers
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

import numpy as np

from hos_jax.data.table import get_modality_name, is_infrared
from hos_jax.inference.model import Model
from hos_jax.search.items import (
    Inputs,
    Item,
    check_modalities,
    create_entry,
    embed_items,
    get_identity,
    has_file_changed,
    list_items,
)
from hos_jax.search.matching import Candidate, extend_ranking, select_matches
from hos_jax.search.removal import EntrySelector, create_superseded_predicate
from hos_jax.search.results import AddResult, QueryResult
from hos_jax.search.store import Entry, IndexStore
from hos_jax.search.thresholds import Calibration, Pairing, Threshold, count_required_identities, read_calibration
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike
from ish_jax.io.images import ImageCrop, create_decode_error
from ish_jax.io.text import escape_control_characters

_log = logging.getLogger(__name__)
_COMMIT_INTERVAL_SECONDS = 2.0

type ThresholdOption = float | Calibration | Literal["calibrated"] | None


# Takes a modality's index, each query's embeddings (frames, dimension) and a count. Yields at least that many
# candidates for each query, best first, unless the index is smaller.
type Ranker[ModalityIndex] = Callable[[ModalityIndex, list[np.ndarray], int], Iterable[list[Candidate]]]


class BaseGallery[ModalityIndex](abc.ABC):
    """A store that is bound to one model, with a `ModalityIndex` in memory for each modality that was searched.

    Attributes:
        item_type: "images" or "tracklets".
        unreadable: A "path: cause" line for each file that was left out of an addition or a search.
        changed: The entries that a search left out because their files were replaced after they were added.
    """

    item_type: str

    def __init__(self, model: Model, path: PathLike | None = None, flip: bool = True) -> None:
        self.model, self.flip = model, bool(flip)
        self.unreadable: list[str] = []
        self.changed: list[str] = []
        self._store, self._lock = IndexStore(path), threading.Lock()
        self._modality_indexes: dict[bool, tuple[int, ModalityIndex]] = {}
        self._max_frame_counts: dict[bool, float] = {}
        self._revision: object = None
        expected = {"holds": self.item_type, "model": model.fingerprint, "flip": self.flip}
        try:
            settings = self._store.open_or_create(lambda: expected | self._create_settings())
            if settings["holds"] != self.item_type:
                raise InputError(f"{path} holds {settings['holds']}, not {self.item_type}.")
            if settings["model"] != model.fingerprint:
                raise InputError(f"{path} holds the embeddings of another model. Use that model, or a new index.")
            if settings["flip"] != self.flip:
                raise InputError(f"{path} was created with flip={not flip}; got flip={flip}. Check --noflip.")
            self._load_settings(settings)
        except BaseException:
            self._store.close()
            raise

    def __len__(self) -> int:
        with self._lock, self._store.transaction():
            return self._store.read_count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.close()

    @property
    def _has_tracklets(self) -> bool:
        return self.item_type == "tracklets"

    def add(self, inputs: Inputs, modality: str | None = None) -> AddResult:
        """Embeds the new and changed items among `inputs`, and commits them every few seconds.

        Args:
            inputs: Image files, directories and manifests, or a mapping from a name to an image or a tracklet's
                frames. Arrays are uint8 or uint16, (height, width) or (height, width, 3) in RGB order, not BGR.
            modality: "visible" or "infrared". Required unless a manifest, a directory name or the index states it.
                Of a manifest with both modalities, it selects the rows.

        Returns:
            The counts, and the files that were left out because they are unreadable.
        """
        listed, problems = list_items(inputs, modality, self._has_tracklets, require_names=True)
        items = list({item.name: item for item in listed}.values())
        with self._lock, self._store.transaction():
            entries = [self._store.read_entry_by_name(item.name) for item in items]
        pending: list[Item] = []
        signatures: list[bytes | None] = []
        for item, entry in zip(items, entries, strict=True):
            # The modality of a format 1 entry may have been guessed from its colour, so it is not reused.
            if item.infrared is None and entry is not None and entry.frame_count is not None:
                item = item._replace(infrared=entry.infrared)
            signature = item.compute_file_signature()
            if (
                entry is None
                or signature is None
                or (entry.file_signature, entry.infrared) != (signature, item.infrared)
            ):
                pending.append(item)
                signatures.append(signature)
        check_modalities(pending, "--gallery_modality")
        existing_items = [item for item, signature in zip(pending, signatures, strict=True) if signature]
        self._remove_superseded_entries(existing_items, {item.name for item in items})

        uncommitted: list[tuple[int, np.ndarray]] = []

        def commit() -> int:
            batch = uncommitted.copy()
            uncommitted.clear()
            encodings = self._encode_items([embeddings for _, embeddings in batch])
            new_entries = [
                (create_entry(pending[index], signatures[index], len(embeddings), code), vector)
                for (index, embeddings), (code, vector) in zip(batch, encodings, strict=True)
            ]
            with self._lock:
                self._store.put_entries(new_entries)
            return len(batch)

        added_count, commit_time = 0, time.monotonic()
        try:
            for embedded in embed_items(self.model, pending, self.flip, problems):
                uncommitted.append(embedded)
                if time.monotonic() > commit_time + _COMMIT_INTERVAL_SECONDS:
                    added_count += commit()
                    commit_time = time.monotonic()
        finally:
            if uncommitted:
                added_count += commit()
        self._report_unreadable(problems)
        return AddResult(added_count, len(items) - len(pending), problems)

    def remove(self, names: Iterable[PathLike] | PathLike) -> int:
        """Erases entries from the index and overwrites their bytes.

        Args:
            names: Names of entries, or the images, directories and manifests that they came from.

        Returns:
            The number of erased entries.

        Raises:
            InputError: If a name matches no entry. The entries of the other names are erased first.
        """
        texts = [os.fspath(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]
        selector = EntrySelector(texts, self._has_tracklets)
        with self._lock:
            removed_count = self._store.remove_entries(selector)
        if selector.unmatched_names:
            raise InputError(
                f"{self._store.name} holds nothing from {', '.join(map(repr, sorted(selector.unmatched_names)))}. "
                f"Removed {removed_count} {self.item_type}."
            )
        return removed_count

    def list_files_in(self, directory: PathLike) -> list[str]:
        """Returns the image files in `directory` that entries were, or may have been, embedded from."""
        real_directory, resolve = os.path.realpath(directory), functools.cache(os.path.realpath)
        with self._lock, self._store.transaction():
            entries = self._store.read_matching_entries(
                lambda entry: bool(entry.thumbnail) and resolve(os.path.dirname(entry.thumbnail)) == real_directory
            )
        if entries and self._has_tracklets:  # only the middle frame's path is stored
            return [file.path for file in os.scandir(str(real_directory))]
        return [entry.thumbnail for _, entry in entries]

    def _remove_superseded_entries(self, items: list[Item], listed_names: set[str]) -> None:
        """Erases the entries that hold the images of the manifest items among `items` under other names."""
        # An image keeps its name, except that format 1 ignored boxes.
        items = [
            item for item in items if item.manifest and (self._has_tracklets or isinstance(item.thumbnail, ImageCrop))
        ]
        if not items:
            return
        is_superseded = create_superseded_predicate(items, listed_names)
        with self._lock:
            removed_count = self._store.remove_entries(is_superseded)
        if removed_count:
            _log.info("Replacing %d %s that the manifest now lists under other names.", removed_count, self.item_type)

    def _search(
        self,
        queries: Inputs,
        modality: str | None,
        top: int,
        among: str | None,
        threshold: float | Calibration | None,
        rank: Ranker[ModalityIndex],
    ) -> list[QueryResult]:
        if not isinstance(top, numbers.Integral) or top < 1:
            raise InputError(f"top must be an integer of at least 1; got {top!r}.")
        modalities = [False, True] if among is None else [is_infrared(among)]
        items, problems = list_items(queries, modality, self._has_tracklets)
        check_modalities(items, "--query_modality")
        embeddings_by_index = dict(embed_items(self.model, items, self.flip, problems))
        if problems and not embeddings_by_index:
            raise create_decode_error(problems)
        self._report_unreadable(problems)
        indices = sorted(embeddings_by_index)
        items, embeddings = [items[index] for index in indices], [embeddings_by_index[index] for index in indices]
        results = list(map(_create_empty_result, items))
        if not results:
            return []

        with self._lock, self._store.transaction():
            modality_indexes = self._load_modality_indexes(modalities)
            gallery_size = sum(size for size, _ in modality_indexes.values())
            read_current_entry = functools.cache(self._read_current_entry)
            logged_pairings: set[Pairing] = set()
            candidate_count = int(top) + any(item.sighting for item in items)  # one may be the query itself
            for infrared, (_, modality_index) in modality_indexes.items():
                rankings = rank(modality_index, embeddings, candidate_count)
                for item, frames, result, ranking in zip(items, embeddings, results, rankings, strict=True):
                    if isinstance(threshold, Calibration):
                        pairing = Pairing(bool(item.infrared), infrared, len(frames) > 1, self._has_tracklets)
                        cutoff = self._compute_threshold(threshold, pairing, gallery_size, len(frames))
                        if pairing not in logged_pairings:
                            _log_threshold(threshold, pairing, gallery_size, cutoff)
                            logged_pairings.add(pairing)
                    else:
                        cutoff = None if threshold is None else Threshold(threshold)
                    if cutoff is not None:
                        result.thresholds[get_modality_name(infrared)] = cutoff
                    candidates = extend_ranking(ranking, functools.partial(rank, modality_index, [frames]))
                    matches, rejected = select_matches(item, candidates, read_current_entry, top, cutoff)
                    # Strangers in the query's modality can outscore the person in the other, so each is ranked apart.
                    for combined, selected in (result.matches, matches), (result.rejected, rejected):
                        position = len(combined) if infrared == item.infrared else 0
                        combined[position:position] = selected
        return [result._replace(rejected=[]) if result.matches else result for result in results]

    def _resolve_threshold(self, threshold: ThresholdOption) -> float | Calibration | None:
        if isinstance(threshold, str) and threshold == "calibrated":
            threshold = read_calibration(self.model)
        if isinstance(threshold, Calibration):
            if (threshold["model"], threshold["flip"]) != (self.model.fingerprint, self.flip):
                raise InputError(
                    "The calibration is for other weights, or another choice of --noflip. "
                    "Run python -m hos_jax.calibrate again, or pass --threshold=none."
                )
            return threshold
        if threshold is not None and not (isinstance(threshold, numbers.Real) and abs(float(threshold)) <= 1):
            raise InputError(f"threshold must be a cosine similarity from -1 to 1; got {threshold!r}.")
        return None if threshold is None else float(threshold)

    def _compute_threshold(
        self, calibration: Calibration, pairing: Pairing, gallery_size: int, query_frame_count: int
    ) -> Threshold | None:
        if not self._has_tracklets:
            return calibration.compute_threshold(pairing, gallery_size)
        infrared = pairing.gallery_infrared
        if infrared not in self._max_frame_counts:
            self._max_frame_counts[infrared] = self._store.read_max_frame_count(infrared)
        return calibration.compute_threshold(
            pairing, gallery_size, (query_frame_count, self._max_frame_counts[infrared])
        )

    def _read_current_entry(self, entry_id: int) -> Entry | None:
        """Returns the entry, or reports it and returns None if its file has been replaced."""
        entry = self._store.read_entry(entry_id)
        if not has_file_changed(entry):
            return entry
        if entry.name not in self.changed:
            self.changed.append(entry.name)
        name = escape_control_characters(entry.name)
        _log.warning("%s has changed since it was indexed, and is left out. Add it again.", name)
        return None

    def _load_modality_indexes(self, modalities: list[bool]) -> dict[bool, tuple[int, ModalityIndex]]:
        """Returns the size and the index of each of these modalities that has entries."""
        revision = self._store.read_revision()
        if revision != self._revision:
            self._modality_indexes, self._max_frame_counts, self._revision = {}, {}, revision
        for infrared in modalities:
            if infrared not in self._modality_indexes:
                ids, codes = self._store.read_codes(infrared)
                self._modality_indexes[infrared] = len(ids), self._create_modality_index(ids, codes)
        loaded = {key: value for key, value in sorted(self._modality_indexes.items()) if key in modalities and value[0]}
        if not loaded:
            modality = f"{get_modality_name(modalities[0])} " if len(modalities) == 1 else ""
            raise InputError(f"{self._store.name} holds no {modality}{self.item_type}.")
        return loaded

    def _report_unreadable(self, problems: list[str]) -> None:
        self.unreadable += problems
        if problems:
            _log.warning("%s", create_decode_error(problems))

    def _create_settings(self) -> dict[str, Any]:
        """Returns the subclass's settings for a new index."""
        return {}

    def _load_settings(self, settings: dict[str, Any]) -> None:  # noqa: B027
        """Reads the subclass's settings from those of the opened index."""

    @abc.abstractmethod
    def _encode_items(self, embeddings: list[np.ndarray]) -> Iterable[tuple[bytes | None, np.ndarray | None]]:
        """Returns the code and the vector to store for each item's embeddings (frames, dimension)."""

    @abc.abstractmethod
    def _create_modality_index(self, ids: list[int], codes: bytes) -> ModalityIndex:
        """Returns the in-memory index of the entries from `IndexStore.read_codes`."""


def _create_empty_result(query: Item) -> QueryResult:
    modality = get_modality_name(bool(query.infrared))
    return QueryResult(query.name, modality, [], query.thumbnail, get_identity(query), [], {}, query.sighting)


def _log_threshold(calibration: Calibration, pairing: Pairing, gallery_size: int, threshold: Threshold | None) -> None:
    if threshold is None:
        _log.warning("No threshold is applied to %s. To set one, run hos_jax.calibrate on tracklets.", pairing)
    elif calibration["format"] == 1:
        _log.warning(
            "The calibration has format 1, whose false-accept rate is for one comparison. Among %d entries, up to "
            "%.0f%% of absent people get a match. Run python -m hos_jax.calibrate again.",
            gallery_size,
            100 * min(1, gallery_size * calibration["false_accept_rate"]),
        )
    else:
        if calibration["people"] < count_required_identities(calibration["false_accept_rate"]):
            _log.warning(
                "The calibration's %d people cannot support its false-accept rate of %g, so it is extrapolated.",
                calibration["people"],
                calibration["false_accept_rate"],
            )
        _log.info(
            "Threshold for %s among %d entries: %.3f. False-accept rate: at most %g. Miss rate: %s per true entry.",
            pairing,
            gallery_size,
            threshold.similarity,
            calibration["false_accept_rate"],
            threshold.format_miss_rate(),
        )
