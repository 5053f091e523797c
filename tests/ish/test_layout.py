"""The import order within ish_jax."""

import ast
from pathlib import Path

import ish_jax

LAYERS = [
    "io",
    "cli",
    "config",
    "encoders",
    "data",
    "kernels",
    "retrieval",
    "learners",
    "set_index",
    "evaluation",
    "commands",
]
COMMAND_MODULES = ["evaluate", "fit", "index", "search", "train", "__main__", "__init__"]


def test_modules_import_only_earlier_layers():
    order, root = LAYERS + COMMAND_MODULES, Path(ish_jax.__file__).parent
    for path in root.rglob("*.py"):
        layer = path.relative_to(root).parts[0].removesuffix(".py")
        if layer == "configs":
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                modules = [node.module]
            for package, *rest in (module.split(".") for module in modules):
                assert package != "hos_jax", path
                if package == "ish_jax":
                    assert order.index(rest[0] if rest else "evaluation") <= order.index(layer), (path, rest)
