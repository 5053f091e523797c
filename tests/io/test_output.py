import csv
import importlib.util
import io
import os
import stat
import sys

import pytest

from ish_jax.io import files, text
from ish_jax.io.errors import InputError
from ish_jax.io.tfds import import_tfds


@pytest.mark.parametrize(
    ("existing_mode", "private", "expected_mode"),
    [(None, True, 0o600), (0o644, True, 0o600), (0o640, True, 0o640), (0o600, False, 0o600), (0o664, False, 0o664)],
)
def test_atomic_write_sets_mode(existing_mode, private, expected_mode, tmp_path):
    target = tmp_path / "a"
    if existing_mode:
        target.touch()
        target.chmod(existing_mode)
    files.write_bytes_atomic(target, b"new", private)
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", expected_mode)


def test_failed_atomic_write_keeps_target_and_deletes_temporary_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match=r"No space.*/a'"), files.atomic_write(tmp_path / "a") as temporary:
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]
    assert files.is_temporary_file(temporary.name)
    assert not files.is_temporary_file(".notes.partial")


def test_output_that_is_an_input_is_rejected(tmp_path):
    (tmp_path / "input").touch()
    (tmp_path / "symbolic").symlink_to("input")
    os.link(tmp_path / "input", tmp_path / "hard")
    files.check_output_is_not_input(tmp_path / "new", [tmp_path / "input"])
    for name in ("input", "symbolic", "hard"):
        with pytest.raises(InputError, match="would overwrite the input"):
            files.check_output_is_not_input(tmp_path / name, [None, tmp_path / "missing", tmp_path / "input"])


def test_unwritable_cache_directory_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOS_JAX_CACHE", str(tmp_path / "file/cache"))
    with pytest.raises(InputError, match="Set the environment variable HOS_JAX_CACHE"):
        files.get_cache_directory("images")


def test_csv_output_contains_no_formula_or_control_character():
    stream = io.StringIO()
    text.write_csv(stream, [["=1+1", " @x", "a\r=cmd", "\x1b[2J", "bad\udcff", -1.5, None]])
    assert list(csv.reader(io.StringIO(stream.getvalue()))) == [
        ["'=1+1", "' @x", r"a\r=cmd", r"\x1b[2J", r"bad\udcff", "-1.5", ""]
    ]


def test_table_keeps_names_as_text():
    rows, headers = [("007", 0.5), ("a|b_\x1b", None), ("1e3", 10.25)], ("name", "score")
    lines = text.format_table(rows, headers).splitlines()
    assert [line.split() for line in lines[1:]] == [["007", "0.500"], [r"a|b_\x1b"], ["1e3", "10.250"]]
    assert len(lines[1]) == len(lines[3])
    assert r"a\|b" in text.format_table(rows, headers, "markdown")
    assert r"\*a\\\|\_ b_c \&lt; &" in text.format_table([[r"*a\|_ b_c &lt; &"]], ["name"], "markdown")
    assert r"b\_" in text.format_table(rows, headers, "latex")
    assert text.format_table([], headers).split() == list(headers)


def test_names_are_normalized_and_limited():
    assert text.parse_name(" Zoe\u0308 ", "the label") == "Zo\u00eb"
    assert text.parse_name("north\N{NO-BREAK SPACE}gate", "the camera") == "north gate"
    with pytest.raises(InputError, match="100,000 characters; the limit is 256"):
        text.parse_name("a" * 100_000, "the label")


def test_missing_tfds_names_cause_and_remedy(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 15, 0))
        with pytest.raises(
            InputError, match=r"prepare requires .*no build for Python 3\.15\. Use Python 3\.12 to 3\.14"
        ):
            import_tfds("prepare")
