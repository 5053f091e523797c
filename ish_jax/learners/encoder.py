"""The base class of everything that a learner fits, and the result of encoding sets."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

# The stored keys that differ from their field's name. Fingerprints depend on the order of the stored keys.
_STORED_KEYS = {"inverse_temperature": "sharpness", "center": "centre"}


class Encoding(NamedTuple):
    """The binary and the real-valued representations of some sets.

    Attributes:
        codes: (sets, bits) booleans.
        embeddings: (sets, k) Vectors whose cosine is a finer similarity. None for the paper's learner.
        bit_values: (sets, bits) The values that the codes round. A query's values rank stored codes better than its
            code does. None for learners whose two sides differ.
    """

    codes: Bool[np.ndarray, "sets bits"]
    embeddings: Float[np.ndarray, "sets k"] | None = None
    bit_values: Float[np.ndarray, "sets bits"] | None = None


@dataclasses.dataclass(frozen=True)
class Parameters:
    """A dataclass that converts to and from stored arrays. Its fields are arrays, scalars, None or `Parameters`."""

    def __getstate__(self) -> dict[str, Any]:
        """Omits cached properties, which hold device arrays and compiled programs."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def to_arrays(self, prefix: str = "") -> dict[str, Any]:
        """Returns the fields by stored key. The keys of a nested value start with its field's name and a dot."""
        arrays: dict[str, Any] = {}
        for name, value in self.__getstate__().items():
            if isinstance(value, Parameters):
                arrays |= value.to_arrays(f"{prefix}{name}.")
            elif value is not None:
                arrays[prefix + _STORED_KEYS.get(name, name)] = value
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], prefix: str = "") -> Self:
        """Inverts `to_arrays`. Raises `KeyError` if a required field is missing."""
        values: dict[str, Any] = {}
        for field in dataclasses.fields(cls):
            key = prefix + _STORED_KEYS.get(field.name, field.name)
            if isinstance(field.type, type) and issubclass(field.type, Parameters):
                values[field.name] = field.type.from_arrays(arrays, f"{key}.")
            elif key in arrays or field.default is dataclasses.MISSING:
                values[field.name] = arrays[key] if arrays[key].ndim else arrays[key].item()
        return cls(**values)
