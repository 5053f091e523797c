"""Runs each notebook with the real default model and the tiny config, and its install cell against a mock of pip."""

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
import types

import jax
import nbformat
import pytest
from nbclient import NotebookClient

from tests.hos.support import ROOT, TINY

NOTEBOOKS = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))


def read_notebook(name):
    return nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)


def get_tagged_cells(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


@pytest.fixture
def execute_notebook(people, run, default_model_directory, tmp_path, monkeypatch):
    """Returns a function that runs a notebook in `tmp_path` and returns its printed text and its image count."""
    shutil.copytree(run, tmp_path / "runs/demo")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)

    def execute(name):
        notebook = read_notebook(name)
        assert not any(cell.get("outputs") for cell in notebook.cells)
        for cell in get_tagged_cells(notebook, "parameters"):
            cell.source += f"\nCONFIG, OVERRIDES = {TINY!r}, [{f'--config.data.root={people}'!r}]"
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
        nbformat.write(notebook, tmp_path / "executed.ipynb")  # for inspection after a failure
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        text = "".join(output.get("text", "") for output in outputs)
        return text, sum("image/png" in output.get("data", {}) for output in outputs)

    return execute


def test_search_notebook_finds_present_and_rejects_absent_identities(execute_notebook, default_model_directory):
    text, image_count = execute_notebook("1_train_and_look")
    assert image_count == 2
    assert int(re.search(r"correct for (\d+) of 20 queries", text)[1]) > 10
    assert int(re.search(r"Present: (\d+) correct", text)[1]) > 5
    assert int(re.search(r"Absent: \d+ no match, (\d+) false", text)[1]) <= 2
    infrared_miss_rate, visible_miss_rate = map(int, re.findall(r"true entry is \D*(\d+)", text))
    assert infrared_miss_rate < visible_miss_rate
    assert not (default_model_directory / "calibration.json").exists()


def test_equations_notebook_shows_collapse_only_without_whitening(execute_notebook):
    text, image_count = execute_notebook("2_equations")
    assert image_count == 13
    correlations = dict(re.findall(r"between hyperedges, (\w+): ([\d.]+)", text))
    assert float(correlations["raw"]) > 0.95
    assert float(correlations["whitened"]) < 0.5


def test_tracklets_notebook_shows_gain_from_reranking_and_from_more_frames(execute_notebook):
    text, image_count = execute_notebook("3_sets_and_tracklets")
    assert image_count == 4
    assert float(re.search(r"mAP is ([\d.]+) for 50 queries", text)[1]) > 0.9
    codes_rank1, reranked_rank1, single_image_rank1 = map(int, re.findall(r"Rank-1 is (\d+)%", text))
    assert reranked_rank1 >= 75
    assert 25 <= codes_rank1 < reranked_rank1
    assert 25 <= single_image_rank1 < reranked_rank1


@pytest.fixture
def run_install_cell(monkeypatch, tmp_path):
    """Returns a function that runs the install cell without hos_jax, and returns pip's sources and constraints."""
    (source,) = {cell.source for name in NOTEBOOKS for cell in get_tagged_cells(read_notebook(name), "install")}
    installed = {"jax": "1", "jaxlib": "1", "jax_cuda12_plugin": "1", "libtpu": "2", "numpy": "3", "jaxtyping": "4"}
    packages = [types.SimpleNamespace(name=name, version=version) for name, version in installed.items()]
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")

    def run_cell(source_setting="", return_code=0):
        calls = []

        def run_pip(command, **_):
            constraints_file, *sources = command[command.index("--constraint") + 1 :]
            calls.append((sources, set(constraints_file.read_text().split())))
            return subprocess.CompletedProcess(command, return_code, "", "ResolutionImpossible")

        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda name: None)
            patch.setattr(importlib.metadata, "distributions", lambda: packages)
            patch.setattr(subprocess, "run", run_pip)
            exec(source.replace('SOURCE = ""', f"SOURCE = {source_setting!r}"), {})
        (call,) = calls
        return call

    return run_cell


def test_install_cell_in_colab_installs_uploaded_wheel_and_pins_jax_and_numpy(run_install_cell, monkeypatch):
    files = types.SimpleNamespace(upload=lambda: {"hos_jax-1-py3-none-any.whl": b""})
    monkeypatch.setitem(sys.modules, "google.colab", types.SimpleNamespace(files=files))
    sources, constraints = run_install_cell()
    assert sources == ["./hos_jax-1-py3-none-any.whl"]
    assert constraints == {"jax==1", "jaxlib==1", "jax_cuda12_plugin==1", "libtpu==2", "numpy==3"}


def test_install_cell_uses_source_or_clone_and_stops_on_failure(run_install_cell, tmp_path):
    with pytest.raises(ValueError, match="Set SOURCE"):
        run_install_cell()
    (tmp_path / "hos_jax").mkdir()
    assert run_install_cell()[0] == [".."]
    assert run_install_cell("git+file:///my copy")[0] == ["git+file:///my copy"]
    with pytest.raises(RuntimeError, match="ResolutionImpossible"):
        run_install_cell(return_code=1)
