"""Run directories in a bucket, through gcsfs, TensorStore and Orbax, against an emulator on loopback."""

import json
import time

import fsspec
import numpy as np
import pytest
from gcp_storage_emulator.server import create_server

import hos_jax
from hos_jax import InputError
from hos_jax.training import lease
from hos_jax.training.logs import read_metrics
from ish_jax.io.files import resolve_path
from tests.hos.support import create_tiny_config, find_free_address, read_weights


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """An empty bucket. No client has credentials; tests/conftest.py keeps them from the metadata server."""
    address = find_free_address()
    host, port = address.split(":")
    with create_server(host, int(port), in_memory=True, default_bucket="bucket"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://{address}")
        patch.setenv("TENSORSTORE_GCS_HTTP_URL", f"http://{address}")
        patch.setenv("TENSORSTORE_GCS_BACKEND", "gcs")
        patch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "anonymous")  # TensorStore then looks for no credentials.
        patch.setenv("CLOUDSDK_CONFIG", str(tmp_path_factory.mktemp("gcloud")))
        patch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
        patch.setenv("EPATH_USE_TF", "false")
        for protocol in ("gs", "gcs"):
            patch.setitem(fsspec.config.conf, protocol, {"token": "anon"})
        patch.setattr(lease, "SETTLE_SECONDS", 0)
        yield resolve_path("gs://bucket")


def test_run_in_bucket_resumes_past_damaged_checkpoint(bucket, people, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workdir = bucket / "run"
    for max_steps in (4, 5):
        hos_jax.fit(create_tiny_config(people, max_steps=max_steps), "gs://bucket/run")
    sizes = lease.get_uncached_filesystem(workdir).du("gs://bucket/run/checkpoints/5", total=False)
    largest_file = resolve_path("gs://" + max(sizes, key=sizes.get))
    content = bytearray(largest_file.read_bytes())
    content[len(content) // 2] ^= 1
    largest_file.write_bytes(bytes(content))

    assert hos_jax.fit(create_tiny_config(people), "gs://bucket/run")["resumed_from_step"] == 4
    np.testing.assert_array_equal(read_weights("gs://bucket/run"), read_weights(run))
    assert [record["step"] for record in read_metrics(workdir)] == list(range(1, 13))
    assert list((workdir / "tensorboard").iterdir())
    assert len(list(workdir.glob("damaged-checkpoint-5-*"))) == 1
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="seed was 0"):
        hos_jax.fit(create_tiny_config(people, seed=1), "gs://bucket/run")


def test_lease_excludes_other_trainers_until_it_expires(bucket):
    workdir = bucket / "leased"
    with lease.lock_directory(workdir), pytest.raises(InputError, match="Another trainer"):
        lease.lock_directory(workdir).__enter__()
    (workdir / "lease.json").write_text(json.dumps({"owner": "killed", "expires": time.time() - 1}))
    with lease.lock_directory(workdir):
        assert json.loads((workdir / "lease.json").read_text())["owner"] != "killed"
