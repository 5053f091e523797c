"""The layouts and tracklet protocols of the video benchmarks HITSZ-VCM and BUPTCampus.

Each tracklet is listed as the frames that its benchmark's test code samples from it, in consecutive rows. The `track`
of a row is its role ("train", "query" or "gallery"), a space and the tracklet's name.
"""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hos_jax.config import DataConfig
from hos_jax.data.table import EvaluationProtocol, ImageTable, Row, get_modality_name
from ish_jax.io.csv_reader import open_text
from ish_jax.io.errors import InputError
from ish_jax.io.manifest import parse_identity, resolve_listed_path

VCM_DESCRIPTION = (
    "HITSZ-VCM (Lin et al., CVPR 2022) comes from its authors, https://github.com/VCM-project233/VCM-HITSZ-data. Its "
    "directory holds info/, and a directory for each identity, which may be in Train/ and Test/."
)
BUPT_DESCRIPTION = (
    "BUPTCampus (Du et al., TIFS 2023) comes from its authors, https://github.com/dyhBUPT/BUPTCampus, for academic "
    "use. Its directory holds DATA/, data_paths.json, train.txt, query.txt and gallery.txt."
)

_VCM_FRAME_COUNT, _VCM_MIN_TRACKLET_LENGTH = 6, 12
_VCM_FRAME_NAME = re.compile(r"(?P<identity>\d{4}).(?P<modality>\d)[^D]*(?P<camera>D[^T]+)T[^F]*F(?P<file>.+)")
_BUPT_FRAME_COUNT = 10


def read_vcm(root: Path, config: DataConfig) -> ImageTable:
    """Lists 6 frames of each tracklet in `info/` that has at least 12."""
    return ImageTable.from_rows(row for split in ("train", "test") for row in _iterate_vcm_rows(root, split))


def _iterate_vcm_rows(root: Path, split: str) -> Iterator[Row]:
    names_file, tracklets_file = root / f"info/{split}_name.txt", root / f"info/track_{split}_info.txt"
    names, tracklets = list(_read_lines(names_file).items()), _read_lines(tracklets_file)
    query_numbers = _read_query_numbers(root / "info/query_IDX.txt", len(tracklets)) if split == "test" else set()
    image_root = root / split.title() if (root / split.title()).is_dir() else root
    identity_by_label: dict[int, str] = {}
    for number, (line_number, line) in enumerate(tracklets.items(), 1):
        if not re.fullmatch(r"\d{1,18}(\s+\d{1,18}){4}", line):
            raise _create_line_error(tracklets_file, line_number, line, "modality, start, end, identity and camera")
        modality, start, end, label, camera = map(int, line.split())
        length = end - start + 1
        if length < _VCM_MIN_TRACKLET_LENGTH:
            continue
        if start < 1 or end > len(names):
            expected = f"frames between 1 and {len(names)}, the length of {names_file.name}"
            raise _create_line_error(tracklets_file, line_number, line, expected)
        role = "train" if split == "train" else "query" if number in query_numbers else "gallery"
        stride = math.ceil(length / _VCM_FRAME_COUNT)
        for frame in range(_VCM_FRAME_COUNT):
            name_line_number, name = names[start - 1 + min(frame * stride, length - 1)]
            match = _VCM_FRAME_NAME.fullmatch(name)
            if not match:
                expected = "a name of the form <identity>M<modality>D<camera>T<tracklet>F<file>"
                raise _create_line_error(names_file, name_line_number, name, expected)
            directory = "ir" if match["modality"] == "1" else "rgb"
            path = resolve_listed_path(image_root, f"{match['identity']}/{directory}/{match['camera']}/{match['file']}")
            identity = identity_by_label.setdefault(label, match["identity"])
            yield Row(path, identity, str(camera), modality == 1, split, f"{role} {number}")


def _read_query_numbers(file: Path, tracklet_count: int) -> set[int]:
    words = " ".join(_read_lines(file).values()).split()
    for word in words:
        if not re.fullmatch(r"\d{1,18}", word) or not 1 <= int(word) <= tracklet_count:
            raise InputError(f"{file} must contain tracklet numbers from 1 to {tracklet_count}; got {word[:40]!r}.")
    return set(map(int, words))


def read_bupt(root: Path, config: DataConfig) -> ImageTable:
    """Lists 10 frames of each tracklet in train.txt, query.txt and gallery.txt. The auxiliary set is not listed."""
    paths_file = root / "data_paths.json"
    with open_text(paths_file) as stream:
        try:
            frame_paths = json.load(stream)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{paths_file} is not valid JSON: {error}") from error

    rows = []
    for role, split in (("train", "train"), ("query", "test"), ("gallery", "test")):
        file = root / f"{role}.txt"
        for line_number, line in _read_lines(file).items():
            fields = line.split()
            if len(fields) != 4 or fields[1] not in ("RGB", "IR", "RGB/IR"):
                raise _create_line_error(file, line_number, line, "identity, RGB or IR or RGB/IR, camera and tracklet")
            identity, modalities, camera, tracklet = fields
            for modality in modalities.split("/"):
                try:
                    frames = frame_paths[identity][modality][camera][tracklet]
                    indices = np.linspace(0, len(frames), _BUPT_FRAME_COUNT, endpoint=False, dtype=int)
                    paths = [resolve_listed_path(root / "DATA", frames[index]) for index in indices]
                except (LookupError, TypeError, AttributeError) as error:
                    expected = f"a tracklet whose {modality} frames {paths_file.name} lists"
                    raise _create_line_error(file, line_number, line, expected) from error
                labels = parse_identity(identity), camera, modality == "IR", split, f"{role} {identity}-{tracklet}"
                rows += [Row(path, *labels) for path in paths]
    return ImageTable.from_rows(rows)


def _read_lines(file: Path) -> dict[int, str]:
    """Returns the stripped lines that are not blank, by line number. Raises InputError if there are none."""
    with open_text(file) as stream:
        lines = {number: line.strip() for number, line in enumerate(stream.read().splitlines(), 1) if line.strip()}
    if not lines:
        raise InputError(f"{file} is empty.")
    return lines


def _create_line_error(file: Path, line_number: int, line: str, expected: str) -> InputError:
    return InputError(f"{file}, line {line_number}: expected {expected}; got {line[:200]!r}.")


def create_vcm_protocols(table: ImageTable, config: DataConfig) -> list[EvaluationProtocol]:
    """Returns both directions. The listed queries are the infrared tracklets, and all others the visible ones."""
    tracklets, is_query = _get_test_tracklets(table, _VCM_FRAME_COUNT)
    infrared, visible = tracklets[is_query], tracklets[~is_query]
    return [_create_protocol(False, "vcm", visible, infrared), _create_protocol(True, "vcm", infrared, visible)]


def create_bupt_protocols(table: ImageTable, config: DataConfig) -> list[EvaluationProtocol]:
    """Returns both directions: the queries of one modality search the gallery tracklets of the other."""
    tracklets, is_query = _get_test_tracklets(table, _BUPT_FRAME_COUNT)
    protocols = []
    for infrared in (False, True):
        has_modality = table.infrared[tracklets[:, 0]] == infrared
        queries, gallery = tracklets[is_query & has_modality], tracklets[~is_query & ~has_modality]
        protocols.append(_create_protocol(infrared, "regdb", queries, gallery))
    return protocols


def _get_test_tracklets(table: ImageTable, frame_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of each test tracklet, shape `[tracklets, frame_count]`, and a mask of the queries."""
    tracklets = table.get_indices("test").reshape(-1, frame_count)
    return tracklets, np.array([track.startswith("query ") for track in table.track[tracklets[:, 0]]], bool)


def _create_protocol(infrared: bool, rule: str, queries: np.ndarray, gallery: np.ndarray) -> EvaluationProtocol:
    name = f"{get_modality_name(infrared)} to {get_modality_name(not infrared)}, tracklets"
    return EvaluationProtocol(name, rule, queries[:, 0], [gallery[:, 0]], np.concatenate([queries, gallery]))
