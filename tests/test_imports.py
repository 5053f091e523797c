"""Imports follow the layers in docs/development.md, and the commands import no heavy library at startup."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import hos_jax
import ish_jax
from hos_jax.__main__ import COMMAND_MODULES

# From the bottom up. A module may import its own subpackage and those of lower layers.
LAYERS = [
    ["ish_jax.io"],
    ["ish_jax"],
    ["hos_jax.ops"],
    ["hos_jax.recipes"],
    ["hos_jax.config"],
    ["hos_jax.parallel"],
    ["hos_jax.model"],
    ["hos_jax.data"],
    ["hos_jax.inference", "hos_jax.footage"],
    ["hos_jax.scoring"],
    ["hos_jax.search", "hos_jax.training"],
    ["hos_jax.experiments", "hos_jax.report"],
    ["hos_jax.cli"],
    ["hos_jax"],  # the commands and the public names
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}


def get_subpackage(module_name):
    """Returns the entry of LAYERS that the module belongs to, or None for another project's module."""
    parts = module_name.split(".")
    if parts[:1] == ["hos_jax"] and parts[-1] == "__main__":
        return "hos_jax"
    return next((name for name in (".".join(parts[:2]), parts[0]) if name in LAYER_INDICES), None)


def iterate_modules():
    """Yields the name and the file of each module of both packages."""
    for package in (hos_jax, ish_jax):
        directory = Path(package.__file__).parent
        for file in sorted(directory.rglob("*.py")):
            yield ".".join(file.relative_to(directory.parent).with_suffix("").parts), file


def iterate_imports(module_name, source):
    """Yields the absolute name of everything that `source` imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module_name.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def find_violations(module_name, source):
    importer, violations = get_subpackage(module_name), []
    for imported_name in iterate_imports(module_name, source):
        imported = get_subpackage(imported_name)
        if imported in (None, importer) or (imported_name == "hos_jax.__version__" and importer.startswith("hos_jax")):
            continue
        if LAYER_INDICES[imported] >= LAYER_INDICES[importer]:
            violations.append(f"{module_name} imports {imported_name}")
    return violations


def test_imports_follow_layers():
    violations = [line for name, file in iterate_modules() for line in find_violations(name, file.read_bytes())]
    assert violations == []


def test_every_subpackage_of_hos_jax_has_a_layer():
    subpackages = {f"hos_jax.{file.parent.name}" for file in Path(hos_jax.__file__).parent.glob("*/__init__.py")}
    assert subpackages <= set(LAYER_INDICES)


def test_upward_and_sibling_imports_are_detected():
    assert find_violations("ish_jax.hasher", "def load():\n    import hos_jax")
    assert find_violations("ish_jax.io.files", "from ish_jax import SetHasher")
    assert find_violations("hos_jax.data.table", "from ..scoring import metrics")
    assert find_violations("hos_jax.search.gallery", "from hos_jax.training.run import fit")
    assert not find_violations("hos_jax.search.gallery", "from hos_jax.data import table")


def test_command_modules_import_no_heavy_library():
    imports = "; ".join(f"import hos_jax.{name}" for name in COMMAND_MODULES)
    script = f"import sys; {imports}; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    heavy_libraries = {"jax", "tensorflow_datasets", "faiss", "matplotlib", "ml_collections", "tensorboardX", "torch"}
    assert heavy_libraries.isdisjoint(result.stdout.split())
