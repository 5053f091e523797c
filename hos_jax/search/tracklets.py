"""`TrackletGallery`: sets of frames as binary codes, shortlisted by Hamming distance and re-ranked by similarity."""

import contextlib
import logging
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from hos_jax.inference.model import Model
from hos_jax.search.base import BaseGallery, ThresholdOption
from hos_jax.search.items import Inputs, compute_mean_embedding
from hos_jax.search.labelled import embed_training_sets, has_training_data
from hos_jax.search.matching import Candidate
from hos_jax.search.results import QueryResult
from hos_jax.search.thresholds import Calibration
from ish_jax import CodeIndex, SetHasher
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike, get_cache_directory, write_bytes_atomic
from ish_jax.retrieval import DEFAULT_SHORTLIST
from ish_jax.retrieval.reranking import rerank_matches

_log = logging.getLogger(__name__)
DEFAULT_BITS = 256
# Random hyperplanes order the tracklets less well than learned codes, so more of them are re-ranked.
RANDOM_SHORTLIST = 2000


class RandomHyperplaneHasher:
    """Codes that need no training data: the signs of random projections of the mean embedding (Charikar, 2002)."""

    holds_training_points = False

    def __init__(self, bits: int, dimension: int) -> None:
        self.bits = bits
        # Stored codes depend on these values. NumPy guarantees the stream of RandomState, and not that of Generator.
        self._projection = np.random.RandomState(0).standard_normal((dimension, bits)).astype(np.float32)

    def encode(self, sets: Iterable[Float[np.ndarray, "_ dimension"]], side: str) -> Bool[np.ndarray, "sets bits"]:
        """Returns a code for each set, as `SetHasher.encode` does. Both sides have the same encoder."""
        return np.stack([compute_mean_embedding(frames) for frames in sets]) @ self._projection > 0


def _fit_hasher(hasher: SetHasher, model: Model, data: PathLike | None, flip: bool) -> bytes:
    _log.info("Learning %d-bit codes from the training identities.", hasher.bits)
    labelled = embed_training_sets(model, data, flip)
    return hasher.fit(labelled.embeddings, labelled.identities).to_bytes()


def _delete_format_1_cache() -> None:
    """Deletes the hashers that were cached for format 1 indexes, because they hold training embeddings."""
    with contextlib.suppress(InputError):  # there is no cache directory
        for file in get_cache_directory("hashers").glob("*.npz"):
            file.unlink(missing_ok=True)


def _create_hasher(model: Model, data: PathLike | None, flip: bool, bits: int) -> bytes | None:
    """Returns a serialized hasher, or None if there is nothing to learn from. That of the model's data is cached."""
    hasher = SetHasher(bits, unseen_classes=True, store_points=False)
    if data is not None:
        return _fit_hasher(hasher, model, data, flip)
    file = get_cache_directory("hashers") / f"{model.fingerprint}-{bits}-{flip}.hasher"
    with contextlib.suppress(FileNotFoundError, InputError):  # a damaged file is replaced
        content = file.read_bytes()
        SetHasher.from_bytes(content, str(file))
        return content
    if not has_training_data(model):
        if "pretrained" not in model.stored.origin:
            _log.info("The model has no labelled training data here, so the codes are random. --data learns them.")
        return None
    content = _fit_hasher(hasher, model, None, flip)
    write_bytes_atomic(file, content)
    return content


class TrackletGallery(BaseGallery[CodeIndex]):
    """Tracklets of either modality.

    Args:
        model: Embeds the frames. An index is bound to its fingerprint.
        path: The index file, which is created or opened. None keeps the index in memory.
        flip: Whether each embedding is averaged with that of the mirror image.
        bits: The code length of a new index. The default is `DEFAULT_BITS`.
        data: The labelled dataset that a new index learns its codes from. The default is the model's training data;
            if that is absent, as for an export, the codes are random projections.
        codes_only: Whether a new index omits the mean embeddings. It then cannot re-rank or apply a threshold.
    """

    item_type = "tracklets"
    hasher: SetHasher | RandomHyperplaneHasher

    def __init__(
        self,
        model: Model,
        path: PathLike | None = None,
        flip: bool = True,
        *,
        bits: int | None = None,
        data: PathLike | None = None,
        codes_only: bool = False,
    ) -> None:
        self._requested_bits, self._data, self.codes_only = bits, data, bool(codes_only)
        _delete_format_1_cache()
        super().__init__(model, path, flip)

    def _create_settings(self) -> dict[str, Any]:
        bits = DEFAULT_BITS if self._requested_bits is None else self._requested_bits
        hasher = _create_hasher(self.model, self._data, self.flip, bits)
        return {"hasher": hasher, "bits": int(bits), "codes_only": self.codes_only}

    def _load_settings(self, settings: dict[str, Any]) -> None:
        if isinstance(settings.get("hasher"), bytes):
            self.hasher = SetHasher.from_bytes(settings["hasher"], self._store.name)
        elif "bits" in settings:
            self.hasher = RandomHyperplaneHasher(settings["bits"], self.model.dimension)
        else:
            raise self._store.create_damage_error("its hasher is missing")
        codes_only = bool(settings.get("codes_only"))
        if self._requested_bits not in (None, self.hasher.bits) or (self.codes_only and not codes_only):
            raise InputError(
                f"Index {self._store.name} has bits={self.hasher.bits}, codes_only={codes_only}; "
                f"got bits={self._requested_bits}, codes_only={self.codes_only}."
            )
        self.codes_only = codes_only
        if self.hasher.holds_training_points:
            _log.warning(
                "%s holds embeddings of training images, on which its codes depend. A new index holds none.",
                self._store.name,
            )

    def search(
        self,
        queries: Inputs,
        modality: str | None = None,
        top: int = 10,
        among: str | None = None,
        threshold: ThresholdOption = "calibrated",
        shortlist: int | None = None,
    ) -> list[QueryResult]:
        """Finds the tracklets that are nearest to each query.

        Args:
            queries: Tracklets or single images, as for `add`.
            modality: The queries' modality. Required unless a manifest or a directory name states it.
            top: The maximum number of matches in each modality of the gallery.
            among: The only modality of the gallery to search.
            threshold: The minimum similarity, a `Calibration`, "calibrated" for the model's own if it has one, or None.
            shortlist: How many of each modality's nearest codes are re-ranked by the cosine of their mean embeddings.
                0 ranks by codes alone. The default is 200 for learned codes, and 2,000 for random ones.

        Returns:
            A result for each readable query, in order. The other queries are listed in `unreadable`.
        """
        if shortlist is None and self.codes_only:
            shortlist = 0
        elif shortlist is None:
            shortlist = DEFAULT_SHORTLIST if isinstance(self.hasher, SetHasher) else RANDOM_SHORTLIST
        if not isinstance(shortlist, numbers.Integral) or shortlist < 0:
            raise InputError(f"shortlist must be an integer of at least 0; got {shortlist!r}.")
        if shortlist and self.codes_only:
            raise InputError(f"shortlist must be 0, because {self._store.name} holds only codes; got {shortlist}.")
        resolved_threshold = self._resolve_threshold(threshold)
        if resolved_threshold is not None and not shortlist:
            if not (threshold == "calibrated" and isinstance(resolved_threshold, Calibration)):
                raise InputError("A threshold needs the re-rank, since codes alone give no similarity.")
            _log.warning("The calibrated threshold is not applied, since codes alone give no similarity.")
            resolved_threshold = None

        def rank(index: CodeIndex, embeddings: list[np.ndarray], count: int) -> Iterator[list[Candidate]]:
            nearest = index.search(self.hasher.encode(embeddings, "query"), max(count, shortlist))
            for frames, matches in zip(embeddings, nearest, strict=True):
                if shortlist:
                    vectors = self._store.read_vectors(matches.ids, self.model.dimension)
                    ids, distances, similarities = rerank_matches(matches, compute_mean_embedding(frames), vectors)
                else:
                    ids, distances, similarities = *matches, None
                scores = [None] * len(ids) if similarities is None else similarities.tolist()
                yield list(map(Candidate, ids, scores, distances.tolist()))

        return self._search(queries, modality, top, among, resolved_threshold, rank)

    def _encode_items(self, embeddings: list[np.ndarray]) -> Iterable[tuple[bytes, np.ndarray | None]]:
        codes = np.packbits(self.hasher.encode(embeddings, "database"), axis=1)
        means = (None if self.codes_only else compute_mean_embedding(frames) for frames in embeddings)
        return zip(map(bytes, codes), means, strict=True)

    def _create_modality_index(self, ids: list[int], codes: bytes) -> CodeIndex:
        if len(codes) != len(ids) * -(-self.hasher.bits // 8):
            raise self._store.create_damage_error("a code has the wrong length")
        return CodeIndex.from_packed(self.hasher.bits, np.frombuffer(codes, np.uint8), list(ids))
