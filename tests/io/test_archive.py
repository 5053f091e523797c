"""The `.npz` container of set hashers and code indexes."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from ish_jax.io.archive import parse_arrays
from ish_jax.io.errors import InputError
from tests.damage import damage_bytes

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["v1-paper.npz", "v3-auto.npz", "v3-auto-index.npz"])
def test_damaged_archive_gives_original_arrays_or_input_error(name):
    content, rng = (TESTS / "ish/stored" / name).read_bytes(), np.random.default_rng(0)
    expected, error_count = parse_arrays(content, name), 0
    for trial in range(300):
        start = content.index(b"PK\1\2") if trial % 2 else 0  # The zip directory has no checksum.
        try:
            np.testing.assert_equal(parse_arrays(content[:start] + damage_bytes(content[start:], rng), name), expected)
        except InputError as error:
            assert name in str(error)
            error_count += 1
    assert error_count > 150


def test_requirements_exclude_numpy_whose_savez_lacks_allow_pickle():
    dependencies = tomllib.loads((TESTS.parent / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    (requirement,) = (item for item in map(Requirement, dependencies) if item.name == "numpy")
    assert not requirement.specifier.contains("2.1.3")
