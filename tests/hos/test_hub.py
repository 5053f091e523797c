"""Loading models from a Hugging Face hub that the tests serve on loopback."""

import hashlib
import http.server
import sys
import threading

import pytest

import hos_jax
from hos_jax import InputError
from hos_jax.inference.storage import CALIBRATION_FILE, MODEL_FILE, read_model, save_model
from ish_jax.io.hub import download_file
from tests.hos.support import ROOT, perturb_weights, start_process

FORMAT_1_RUN = ROOT / "tests/hos/stored/format1"
HUB_ID = "hf://lab/night"


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves /lab/night/resolve/<revision>/<filename>."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        repository, _, location = self.path.partition("/resolve/")
        revision, _, filename = location.partition("/")
        commit = self.server.head if revision == "main" else revision
        files = self.server.commits.get(commit, {}) if repository == "/lab/night" else {}
        self.content = files.get(filename, b"")
        self.send_response(self.server.statuses.get(filename) or (200 if self.content else 404))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(self.content).hexdigest())
        self.send_header("Content-Length", len(self.content))
        self.end_headers()
        self.server.after_request()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)


class HubServer(http.server.HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.commits, self.statuses, self.requests, self.head = {}, {}, [], None
        self.after_request = lambda: None

    def commit_files(self, files):
        previous_files = self.commits.get(self.head, {})
        self.head = f"{len(self.commits) + 1:040x}"
        self.commits[self.head] = previous_files | files


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on which lab/night has a model and a calibration.json, and empty caches."""
    with HubServer() as server:
        server.commit_files({MODEL_FILE: (FORMAT_1_RUN / MODEL_FILE).read_bytes(), CALIBRATION_FILE: b"first"})
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "huggingface"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 60,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("HOS_JAX_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def read_calibration(hub_id=HUB_ID):
    return (hos_jax.load(hub_id).directory / CALIBRATION_FILE).read_bytes()


def test_load_downloads_model_and_thresholds(hub):
    assert hos_jax.load(HUB_ID).fingerprint == hos_jax.load(FORMAT_1_RUN).fingerprint
    assert read_calibration() == b"first"


def test_model_without_thresholds_loads(hub):
    del hub.commits[hub.head][CALIBRATION_FILE]
    assert not (hos_jax.load(HUB_ID).directory / CALIBRATION_FILE).exists()


@pytest.mark.parametrize("filename", [MODEL_FILE, CALIBRATION_FILE])
def test_outage_is_an_error_and_offline_mode_uses_earlier_download(hub, monkeypatch, filename):
    hub.statuses[filename] = 503
    with pytest.raises(InputError, match=r"Could not download hf://lab/night.*503"):
        hos_jax.load(HUB_ID)
    hub.statuses.clear()
    assert read_calibration() == b"first"
    hub.statuses[filename] = 503
    with pytest.raises(InputError, match="HF_HUB_OFFLINE=1"):
        hos_jax.load(HUB_ID)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read_calibration() == b"first"


def test_offline_load_works_in_new_process(hub):
    """The `hub` fixture has imported parts of huggingface_hub that a user's process has not."""
    directory = hos_jax.load(HUB_ID).directory
    script = f"from ish_jax.io import hub; print(hub.download_snapshot({HUB_ID!r}, {MODEL_FILE!r}, []))"
    with start_process([sys.executable, "-c", script], HF_HUB_OFFLINE="1") as process:
        assert process.communicate()[0].strip() == str(directory)


def test_updated_model_gets_its_own_thresholds(hub, tmp_path):
    first_commit, updated_model = hub.head, perturb_weights(hos_jax.load(HUB_ID))
    save_model(tmp_path / MODEL_FILE, updated_model.stored)
    hub.commit_files({MODEL_FILE: (tmp_path / MODEL_FILE).read_bytes(), CALIBRATION_FILE: b"second"})
    assert hos_jax.load(HUB_ID).fingerprint == updated_model.fingerprint
    assert read_calibration() == b"second"
    assert read_calibration(f"{HUB_ID}@{first_commit}") == b"first"


def test_commit_during_download_does_not_mix_revisions(hub):
    hub.after_request = lambda: hub.commit_files({CALIBRATION_FILE: b"second"})
    assert read_calibration() == b"first"


def test_local_thresholds_stay_until_model_or_thresholds_change_on_hub(hub):
    (hos_jax.load(HUB_ID).directory / CALIBRATION_FILE).write_bytes(b"local")
    hub.commit_files({"README.md": b"text"})
    assert read_calibration() == b"local"
    hub.commit_files({CALIBRATION_FILE: b"second"})
    assert read_calibration() == b"second"


def test_missing_path_is_not_requested_from_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"no such file or directory.*hf://owner/name"):
        hos_jax.load("lab/night")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("hub_id", "message"),
    [("hf://lab/other", "Could not download"), ("hf://night", "has the form"), ("hf://lab/..", "has the form")],
)
def test_invalid_hub_id_is_refused(hub, hub_id, message):
    with pytest.raises(InputError, match=message):
        hos_jax.load(hub_id)


@pytest.mark.parametrize("hub_id", ["lab/night", HUB_ID])
def test_download_file_accepts_optional_prefix(hub, hub_id):
    assert read_model(download_file(hub_id, MODEL_FILE)).num_classes == 6


def test_practically_infinite_timeout_does_not_overflow(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    with open(download_file(HUB_ID, CALIBRATION_FILE, ""), "rb") as file:
        assert file.read() == b"first"
