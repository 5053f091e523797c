"""The environment of all tests: offline, with a temporary cache and fast compilation."""

import importlib.util
import os
import sys

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
# Google's storage clients otherwise query the cloud metadata server and the storage control API.
os.environ.update(NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="1", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin, which stalls them when workers share the cores.
# The tests' models are so small that optimizing their programs would take most of the time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")  # Subprocesses inherit it.

if sys.version_info >= (3, 15):
    from jaxtyping import _import_hook

    # The import hook of jaxtyping 0.3.11 predates two changes to importlib: `debug_override` is gone, and
    # `source_to_code` also receives the module's name.
    _import_hook.cache_from_source = lambda path, _debug_override=None, *, optimization: (
        importlib.util.cache_from_source(path, optimization=optimization)
    )
    _source_to_code = _import_hook._JaxtypingLoader.source_to_code
    _import_hook._JaxtypingLoader.source_to_code = lambda self, data, path, *_: _source_to_code(self, data, path)


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Keeps tests out of the user's cache directory, and lets all workers share compiled programs."""
    import jax

    base_directory = tmp_path_factory.getbasetemp()
    cache_directory = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "cache"
    os.environ["HOS_JAX_CACHE"] = str(cache_directory)
    compilation_cache = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(cache_directory / "compiled")
    jax.config.update("jax_compilation_cache_dir", compilation_cache)
    min_compile_seconds = float(os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", min_compile_seconds)


@pytest.fixture(scope="session")
def default_model_directory(temporary_cache):
    """Downloads the default model into the tests' cache, so that `hos_jax.load()` then works offline."""
    from hos_jax.inference.pretrained import ensure_pretrained_model

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        return ensure_pretrained_model()
