"""Checks of the sets, labels, codes and integers that callers pass to the public API."""

import numbers
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from ish_jax.io.errors import InputError
from ish_jax.io.text import normalize_name


def check_integer(value: Any, name: str, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as an int, or raises `InputError` if it is no integer from `minimum` to `maximum`."""
    if not isinstance(value, numbers.Integral) or int(value) < minimum or (maximum and int(value) > maximum):
        limits = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be an integer {limits}; got {value!r}.")
    return int(value)


def check_codes(codes: ArrayLike, name: str = "codes", bits: int | None = None) -> Bool[np.ndarray, "codes bits"]:
    """Converts binary codes to booleans.

    Args:
        codes: (n, bits) booleans, 0 and 1, or -1 and +1.
        name: The parameter that error messages name.
        bits: The required code length, if any.

    Raises:
        InputError: The shape is wrong, or the codes are packed, real-valued or NaN.
    """
    try:
        array = np.asarray(codes)
    except ValueError as error:
        raise InputError(f"{name} must have shape (n, {bits or 'bits'}): {error}") from error
    if array.ndim != 2 or not array.shape[1] or bits not in (None, array.shape[1]):
        raise InputError(f"{name} must have shape (n, {bits or 'bits'}); got {array.shape}.")
    if array.dtype == bool:
        return array
    is_one = array == 1
    if not (np.all(is_one | (array == 0)) or np.all(is_one | (array == -1))):
        raise InputError(
            f"{name} must be booleans, 0 and 1, or -1 and +1. "
            "Convert packed codes with np.unpackbits and real values with `values > 0`."
        )
    return is_one


def get_column_names(points: Any) -> list[str] | None:
    """Returns the column names of a DataFrame, stripped and in lower case as in CSV input. An array has none."""
    if not hasattr(points, "columns"):
        return None
    names = getattr(points, "column_names", points.columns)  # The `columns` of a PyArrow table are its data.
    names = [normalize_name(str(name)) for name in names]
    lower_case_names = [name.lower() for name in names]
    return lower_case_names if len(set(lower_case_names)) == len(names) else names


def find_column_order(columns: Sequence[str], expected_columns: Sequence[str], source: str) -> list[int]:
    """Returns the index in `columns` of each of `expected_columns`.

    Raises:
        InputError: A column is repeated, missing or extra. The message starts with `source`.
    """
    if list(columns) == list(expected_columns):
        return list(range(len(columns)))
    index_by_name = {name: index for index, name in enumerate(columns)}
    if len(index_by_name) < len(columns):
        raise InputError(f"{source}: the column {Counter(columns).most_common(1)[0][0]!r} occurs more than once.")
    for name in sorted(index_by_name.keys() ^ set(expected_columns)):
        problem = "is not one that the model was fitted on" if name in index_by_name else "is missing"
        raise InputError(f"{source}: the column {name!r} {problem}.")
    return [index_by_name[name] for name in expected_columns]


def _convert_points(points: ArrayLike, name: str) -> np.ndarray:
    try:
        array = np.asarray(points)
        if array.dtype.kind not in "biufc":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an (n, d) array of numbers: {error}") from error
    if array.size == 0:
        raise InputError(f"{name} is empty: its shape is {array.shape}.")
    if array.ndim != 2:
        raise InputError(
            f"{name} has shape {array.shape}, but each set must be (points, dimensions). "
            "Pass one set as [points], and still images as points[:, None]."
        )
    if array.dtype.kind == "c":
        raise InputError(f"{name} holds complex numbers.")
    if np.ma.is_masked(points):
        raise InputError(f"{name} holds masked values.")
    if not np.isfinite(array).all():
        point_index, dimension_index = np.argwhere(~np.isfinite(array))[0]
        raise InputError(f"{name} holds NaN or infinity (point {point_index}, dimension {dimension_index}).")
    return array


def check_sets(
    sets: Iterable[ArrayLike],
    *,
    dimension: int | None = None,
    columns: Sequence[str] | None = None,
    prefix: str = "set",
    ids: Sequence[str] = (),
) -> tuple[list[np.ndarray], list[str] | None]:
    """Converts point sets to arrays.

    Args:
        sets: (n_i, d) arrays or DataFrames.
        dimension: The required d. The default is that of the first set.
        columns: The required column names. DataFrames are reordered to match. The default is the first DataFrame's.
        prefix: What error messages call a set.
        ids: The names of the sets in error messages. The default is their indices.

    Returns:
        The (n_i, d) arrays, and their column names if any are known.

    Raises:
        InputError: A set is empty, is not finite, or has other dimensions or columns. The message names it.
    """
    if hasattr(sets, "columns"):
        raise InputError("sets is one DataFrame. Pass a list with one DataFrame or array for each set.")
    arrays, is_iterator = [], iter(sets) is sets
    for index, points in enumerate(sets):
        name = f"{prefix} {ids[index]!r}" if ids else f"{prefix} {index}"
        array, set_columns = _convert_points(points, name), get_column_names(points)
        if set_columns is not None:
            columns = columns or set_columns
            array = array[:, find_column_order(set_columns, columns, name)]
        dimension = dimension or array.shape[1]
        if array.shape[1] != dimension:
            raise InputError(f"{name} has {array.shape[1]} dimensions where {dimension} are expected.")
        # An iterator may overwrite one buffer with each set.
        arrays.append(array.copy() if is_iterator else array)
    return arrays, list(columns) if columns else None


def encode_labels(**labels_and_counts: tuple[ArrayLike, int]) -> tuple[list[Any], list[Int[np.ndarray, " _"]]]:
    """Numbers the classes of one or more label arrays jointly.

    Args:
        **labels_and_counts: For each parameter name, its labels and their required count.
            The labels must be all numbers or all strings. Strings are compared in Unicode form NFC.

    Returns:
        The sorted distinct labels, and for each array the index of each of its labels in that list.

    Raises:
        InputError: A count is wrong, a label is missing, or numbers and strings are mixed.
    """
    groups, inverses = [], []
    for name, (labels, count) in labels_and_counts.items():
        array = labels if isinstance(labels, np.ndarray) else np.asarray(labels, dtype=object)
        if array.shape != (count,):
            raise InputError(f"{name} must have shape ({count},); got {array.shape}.")
        first_indices = inverse = np.arange(count)
        if array.dtype != object:  # Only the distinct values need the slow loop below.
            array, first_indices, inverse = np.unique(array, return_index=True, return_inverse=True)
        group = [label.item() if isinstance(label, np.generic) else label for label in array]
        for index, label in enumerate(group):
            if isinstance(label, str):
                group[index] = unicodedata.normalize("NFC", label)
            elif not isinstance(label, numbers.Number | bytes) or label != label:
                raise InputError(f"{name}[{first_indices[index]}] is {label}; labels must be numbers or strings.")
        groups.append(group)
        inverses.append(inverse)
    try:
        distinct_labels = sorted(set().union(*groups))
    except TypeError as error:
        raise InputError(f"{' and '.join(labels_and_counts)} must be all numbers or all strings: {error}") from error
    class_by_label = {label: index for index, label in enumerate(distinct_labels)}
    classes = (np.array([class_by_label[label] for label in group], np.int64) for group in groups)
    return distinct_labels, [values[inverse] for values, inverse in zip(classes, inverses, strict=True)]
