"""`SetHasher`: fits binary codes for sets of points, encodes sets, and stores the model."""

import dataclasses
import hashlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from ish_jax.data.sets import (
    SIDES,
    Sets,
    compute_center_and_scale,
    get_set_sizes,
    split_singleton_classes,
    standardize_sets,
)
from ish_jax.data.validation import check_integer, check_sets, encode_labels
from ish_jax.io.archive import open_archive, read_file_bytes, serialize_archive
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike, write_bytes_atomic
from ish_jax.learners.codes import l2_normalize
from ish_jax.learners.encoder import Encoding
from ish_jax.learners.hybrid import GatedHybridEncoder, HybridEncoder, add_class_signal
from ish_jax.learners.paper import BoostedEncoder, Side, fit_boosted, split_sides
from ish_jax.learners.projection import KERNEL_GAMMAS, ProjectionEncoder, fit_projection
from ish_jax.learners.stored import CodewordEncoder, RadiusHybridEncoder

FORMAT_VERSION = 3
MAX_BITS = 4096
_PAPER_BITS = 48
_VALUES_PER_CHUNK = 2**25

type Encoder = BoostedEncoder | CodewordEncoder | HybridEncoder | ProjectionEncoder
_ENCODER_CLASSES: dict[str, type[Encoder]] = {
    "boosted": BoostedEncoder,
    "codeword": CodewordEncoder,
    "gated": GatedHybridEncoder,
    "hybrid": RadiusHybridEncoder,
    "projection": ProjectionEncoder,
}

_blas_lock, _blas_limit, _blas_user_count = threading.Lock(), ExitStack(), 0


@contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Runs BLAS on one thread. Its idle threads spin, which slows small solves twentyfold on a busy machine.

    The limit is process-wide, so the first of several concurrent callers sets it and the last restores it.
    """
    global _blas_user_count
    with _blas_lock:
        if not _blas_user_count:
            _blas_limit.enter_context(threadpool_limits(1, user_api="blas"))
        _blas_user_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_user_count -= 1
            if not _blas_user_count:
                _blas_limit.close()


@dataclasses.dataclass(eq=False)
class SetHasher:
    """Maps sets of points to binary codes whose Hamming distance is small within a class.

    It can be pickled, and follows scikit-learn's `get_params`, `set_params` and `clone`.

    Attributes:
        bits: The code length. If None, `fit` selects it on held-out classes and sets this attribute.
        learner: "auto" selects its settings by validation on the training sets. "paper" is Algorithm 1.
        unseen_classes: Whether only classes absent from training will be searched, so that no classifier is needed.
        store_points: Whether the model may hold training points. False requires `unseen_classes`.
        seed: The seed of every random choice.
        kernels: For the paper's learner: "both", "structural" or "statistical".
        rounds: For the paper's learner: the number of boosting rounds per bit, T.
        max_iterations: For the paper's learner: the limit on its outer loop. 0 skips the loop.
        metadata: JSON-serializable values that are saved with the model.
        validation_scores: After `fit`, the mAP of the codes on held-out training classes ("unseen_classes") and on
            held-out sets of the training classes ("seen_classes"), each only if the data allowed it to be measured.

    Example:
        >>> import numpy as np
        >>> from ish_jax import SetHasher
        >>> rng = np.random.default_rng(0)
        >>> centers = 5 * rng.normal(size=(4, 16))
        >>> labels = [0, 1, 2, 3] * 3
        >>> sets = [centers[label] + rng.normal(size=(5, 16)) for label in labels]
        >>> hasher = SetHasher(bits=32).fit(sets, labels)
        >>> query = hasher.encode([centers[2] + rng.normal(size=(3, 16))], side="query")
        >>> distances = (query != hasher.encode(sets, side="database")).sum(1)
        >>> labels[distances.argmin()]
        2
    """

    bits: int = None  # type: ignore[assignment]  # Only an unfitted hasher has None, so callers need no check.
    _: dataclasses.KW_ONLY
    learner: str = "auto"
    unseen_classes: bool = False
    store_points: bool = True
    seed: int = 0
    kernels: str = "both"
    rounds: int = 15
    max_iterations: int = 5
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.bits is not None:
            self.bits = check_integer(self.bits, "bits", 1, MAX_BITS)
        self.rounds = check_integer(self.rounds, "rounds", 1, 1000)
        self.max_iterations = check_integer(self.max_iterations, "max_iterations", 0, 1000)
        self.seed = check_integer(self.seed, "seed", 0)
        self.unseen_classes, self.store_points = bool(self.unseen_classes), bool(self.store_points)
        if self.learner not in ("auto", "paper"):
            raise InputError(f"learner must be 'auto' or 'paper'; got {self.learner!r}.")
        if self.kernels not in ("both", "structural", "statistical"):
            raise InputError(f"kernels must be 'both', 'structural' or 'statistical'; got {self.kernels!r}.")
        if self.learner == "paper" and self.unseen_classes:
            raise InputError("learner='paper' fits codes to the training classes. unseen_classes requires 'auto'.")
        if not self.store_points and not self.unseen_classes:
            raise InputError("store_points=False requires unseen_classes=True: the other learners need those points.")
        paper_settings = "kernels", "rounds", "max_iterations"
        if self.learner == "auto" and any(getattr(self, name) != getattr(SetHasher, name) for name in paper_settings):
            raise InputError("kernels, rounds and max_iterations are settings of learner='paper'.")
        self._encoder: Encoder | None = None
        self._columns: list[str] | None = None
        self._has_selected_bits = False
        self.validation_scores: dict[str, float] = {}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Returns the constructor's arguments. `deep` has no effect, since none of them is an estimator."""
        params = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return params | {"bits": None} if self._has_selected_bits else params

    def set_params(self, **params: Any) -> Self:
        """Changes constructor arguments, discards the fitted model, and returns self."""
        for name in params.keys() - self.get_params().keys():
            raise InputError(f"SetHasher has no parameter {name!r}.")
        self.__dict__ = type(self)(**self.get_params() | params).__dict__
        return self

    @property
    def encoder(self) -> Encoder:
        """The fitted arrays and the selected settings."""
        if self._encoder is None:
            raise InputError("This SetHasher is not fitted: call fit, or use SetHasher.load.")
        return self._encoder

    @property
    def columns(self) -> list[str] | None:
        """The names of the dimensions, if the training sets were DataFrames or came from a CSV file."""
        return self._columns or self.metadata.get("columns")

    @property
    def holds_training_points(self) -> bool:
        """Whether single training points can be read from the model."""
        return not isinstance(self.encoder, ProjectionEncoder) or len(self.encoder.landmarks) > 0

    @property
    def fingerprint(self) -> str:
        """A digest of the fitted arrays. Codes are comparable only if their models' fingerprints are equal."""
        digest = hashlib.sha256()
        for _, value in sorted(self._get_arrays().items()):
            digest.update(np.asarray(value).tobytes())
        return digest.hexdigest()[:16]

    def fit(
        self,
        sets: Iterable[ArrayLike],
        labels: ArrayLike | None = None,
        query_sets: Iterable[ArrayLike] | None = None,
        query_labels: ArrayLike | None = None,
    ) -> Self:
        """Fits the model.

        Args:
            sets: (n_i, d) arrays or DataFrames.
            labels: (sets,) numbers or strings, of at least two classes. Without labels, the model learns to ignore
                the variation within each set, and has no classifier.
            query_sets: Further (n_i, d) examples that resemble the queries, such as still images (`points[:, None]`).
                They are the q side of the paper's learner, which otherwise halves `sets`.
            query_labels: (query_sets,) Their labels.

        Returns:
            self.

        Raises:
            InputError: If a set or label is invalid. The message names it.
        """
        examples, columns = check_sets(sets)
        if not examples:
            raise InputError("There are no training sets.")
        if (query_sets is None) != (query_labels is None):
            raise InputError("query_sets and query_labels must be given together.")
        set_count, has_labels = len(examples), labels is not None
        if labels is None:
            if self.learner == "paper" or query_sets is not None:
                raise InputError("learner='paper' and query_sets require labels.")
            if set_count < 2:
                raise InputError("Training without labels requires at least two sets.")
            labels = np.arange(set_count)
        labels_and_counts = {"labels": (labels, set_count)}
        if query_sets is not None and query_labels is not None:
            examples += check_sets(query_sets, dimension=examples[0].shape[1], columns=columns, prefix="query set")[0]
            labels_and_counts["query_labels"] = query_labels, len(examples) - set_count
        class_names, class_arrays = encode_labels(**labels_and_counts)
        if len(class_names) < 2:
            raise InputError(f"Training requires at least two classes, but every label is {class_names[0]!r}.")
        if self.learner == "paper" and query_sets is not None:
            for class_index in np.setxor1d(*class_arrays):
                raise InputError(f"Class {class_names[class_index]!r} must occur in both labels and query_labels.")
        if all((points == examples[0][0]).all() for points in examples):
            raise InputError("Every training point is the same, so the classes cannot be distinguished.")
        center, scale = compute_center_and_scale(examples)
        with _limit_blas_threads():
            examples = standardize_sets(examples, center, scale)
            self._fit_encoder(examples, np.concatenate(class_arrays), set_count, has_labels)
        self._center, self._scale, self._columns = center, scale, columns
        return self

    def _fit_encoder(self, sets: Sets, classes: np.ndarray, first_query_index: int, has_labels: bool) -> None:
        rng, requested_bits = np.random.default_rng(self.seed), self.get_params()["bits"]
        encoder: Encoder
        if self.learner == "paper":
            bits, scores = requested_bits or _PAPER_BITS, {}
            encoder = self._fit_paper_encoder(sets, classes, first_query_index, bits, rng)
        else:
            sets, classes = split_singleton_classes(sets, classes)
            gammas = KERNEL_GAMMAS if self.unseen_classes and self.store_points else ()
            fit = fit_projection(sets, classes, requested_bits, gammas, rng)
            encoder, bits, scores = fit.encoder, fit.settings.bits, {"unseen_classes": fit.held_out_map}
            if has_labels and not self.unseen_classes:
                encoder, scores["seen_classes"] = add_class_signal(fit, sets, classes, rng)
        self._encoder, self.bits, self._has_selected_bits = encoder, bits, requested_bits is None
        self.validation_scores = {name: score for name, score in scores.items() if score is not None}

    def _fit_paper_encoder(
        self, sets: Sets, classes: np.ndarray, first_query_index: int, bits: int, rng: np.random.Generator
    ) -> BoostedEncoder:
        q, r = (Side(sets[part], classes[part]) for part in (slice(first_query_index, None), slice(first_query_index)))
        if not len(q.sets):
            q, r = split_sides(sets, classes, rng)
        return fit_boosted(
            q, r, bits, kernels=self.kernels, rounds=self.rounds, max_iterations=self.max_iterations, rng=rng
        )

    def encode(self, sets: Iterable[ArrayLike], side: str) -> Bool[np.ndarray, "sets bits"]:
        """Computes the code of each set.

        Args:
            sets: (n_i, d) arrays, or DataFrames, whose columns are matched by name to those of training.
            side: "query" or "database". Compare one side's codes with the other's, since their encoders may differ.

        Returns:
            (sets, bits) booleans.
        """
        return np.concatenate([encoding.codes for encoding in self._iterate_encodings(sets, side)])

    def embed(self, sets: Iterable[ArrayLike]) -> Float[np.ndarray, "sets k"]:
        """Computes a real-valued vector of each set. Their dot product is a finer similarity than that of the codes.

        Args:
            sets: As for `encode`.

        Returns:
            (sets, k) float32 unit vectors. k depends on the fitted model.

        Raises:
            InputError: For the paper's learner, which has no embedding.
        """
        embeddings = self.compute_encoding(sets, "database").embeddings
        if embeddings is None:
            raise InputError("learner='paper' has codes but no embedding.")
        return embeddings

    def compute_encoding(self, sets: Iterable[ArrayLike], side: str) -> Encoding:
        """Returns the results of `encode` and `embed`, and the bit values as float32 unit vectors, in one pass."""

        def normalize(vectors: np.ndarray | None) -> np.ndarray | None:
            return None if vectors is None else l2_normalize(vectors).astype(np.float32)

        chunks = [(codes, *map(normalize, vectors)) for codes, *vectors in self._iterate_encodings(sets, side)]
        return Encoding(*(None if parts[0] is None else np.concatenate(parts) for parts in zip(*chunks, strict=True)))

    def _iterate_encodings(self, sets: Iterable[ArrayLike], side: str) -> Iterator[Encoding]:
        """Checks and standardizes `sets`, and encodes them in one or more chunks, which bounds the memory."""
        if side not in SIDES:
            raise InputError(f"side must be 'query' or 'database'; got {side!r}.")
        encoder, dimension = self.encoder, len(self._center)
        arrays, _ = check_sets(sets, dimension=dimension, columns=self.columns)
        if not arrays:  # The encoding of any set gives the widths of the empty results.
            encoding = encoder.encode(np.zeros((1, 1, dimension), np.float32), side)
            yield Encoding(*(None if values is None else values[:0] for values in encoding))
        # A set needs memory for its points and for a row of kernel values.
        chunk_indices = np.cumsum(get_set_sizes(arrays) * dimension + 2048) // _VALUES_PER_CHUNK
        for chunk_index in np.unique(chunk_indices):
            start, stop = np.searchsorted(chunk_indices, [chunk_index, chunk_index + 1])
            yield encoder.encode(standardize_sets(arrays[start:stop], self._center, self._scale), side)

    def _get_arrays(self) -> dict[str, Any]:
        return self.encoder.to_arrays() | {"input_centre": self._center, "input_scale": self._scale}

    def to_bytes(self) -> bytes:
        """Returns the content of the model's file."""
        encoder_name = next(name for name, cls in _ENCODER_CLASSES.items() if isinstance(self.encoder, cls))
        header: dict[str, Any] = {"settings": self.get_params(), "encoder": encoder_name, "columns": self._columns}
        header |= {"bits": self.bits, "validation_scores": self.validation_scores}
        return serialize_archive("model", FORMAT_VERSION, header, self._get_arrays())

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "the model") -> Self:
        """Inverts `to_bytes`, for any format version. Raises an `InputError` that has `name` if it is damaged."""
        with open_archive(content, name, "model", FORMAT_VERSION) as (header, arrays):
            hasher = cls(**header["settings"])
            if header["version"] == 1:
                auto_encoder_name = "projection" if hasher.unseen_classes else "codeword"
                header |= {"encoder": "boosted" if hasher.learner == "paper" else auto_encoder_name, "columns": None}
            hasher._encoder = _ENCODER_CLASSES[header["encoder"]].from_arrays(arrays)
            hasher._center, hasher._scale = arrays["input_centre"], arrays["input_scale"].item()
            hasher._columns = header["columns"]
            if header["version"] >= 3:
                hasher._has_selected_bits, hasher.bits = hasher.bits is None, header["bits"]
                hasher.validation_scores = header["validation_scores"]
        return hasher

    def save(self, path: PathLike) -> None:
        """Writes the model to one file atomically, readable only by its owner. See `holds_training_points`."""
        write_bytes_atomic(path, self.to_bytes())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads a file that `save` wrote. Raises `InputError` if it is damaged."""
        return cls.from_bytes(read_file_bytes(path), str(path))
