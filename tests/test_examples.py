"""Runs the `>>>` examples in the docstrings of both packages, whether they come from the checkout or from a wheel."""

import doctest
import importlib
from pathlib import Path

import pytest

import hos_jax
import ish_jax

MAIN_CALLS = [
    (hos_jax, "fit"),
    (hos_jax, "load"),
    (hos_jax, "score"),
    (hos_jax, "Gallery"),
    (ish_jax, "SetHasher"),
    (ish_jax, "CodeIndex"),
]


def find_modules_with_examples(package):
    root = Path(package.__file__).parent
    files = [file for file in sorted(root.rglob("*.py")) if b">>> " in file.read_bytes()]
    return [".".join(file.relative_to(root.parent).with_suffix("").parts) for file in files]


@pytest.mark.parametrize("module_name", find_modules_with_examples(hos_jax) + find_modules_with_examples(ish_jax))
def test_examples_print_documented_output(module_name, default_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(importlib.import_module(module_name), verbose=False, optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize(("package", "name"), MAIN_CALLS)
def test_main_call_has_example(package, name):
    assert doctest.DocTestParser().get_examples(getattr(package, name).__doc__)
