"""The layouts and gallery draws of RegDB, SYSU-MM01 and LLCM."""

import os
import random
import re
from pathlib import Path

import numpy as np

from hos_jax.config import DataConfig
from hos_jax.data.table import EvaluationProtocol, ImageTable, Row, create_bidirectional_protocols
from ish_jax.io.csv_reader import open_text
from ish_jax.io.discovery import find_image_files
from ish_jax.io.errors import InputError
from ish_jax.io.manifest import parse_identity, resolve_listed_path

REGDB_DESCRIPTION = (
    "RegDB (Nguyen et al., Sensors 2017) comes from its authors at Dongguk University, under a signed "
    "agreement: http://dm.dongguk.edu/link.html (DBPerson-Recog-DB1). Its directory holds Visible/, Thermal/ and idx/."
)
SYSU_DESCRIPTION = (
    "SYSU-MM01 (Wu et al., ICCV 2017) comes from its authors, https://github.com/wuancong/SYSU-MM01, under a signed "
    "agreement. Its directory holds cam1/ to cam6/ and exp/."
)
LLCM_DESCRIPTION = (
    "LLCM (Zhang and Wang, CVPR 2023) comes from its authors, https://github.com/ZYK100/LLCM, under a signed "
    "agreement. Its directory holds idx/, vis/, nir/, test_vis/ and test_nir/."
)

_GALLERY_COUNT = 10
_SYSU_GALLERY_CAMERAS = {"all": ["1", "2", "4", "5"], "indoor": ["1", "2"]}


def list_regdb_trials(root: Path) -> list[int]:
    """Returns the sorted numbers of the trials that have index files in the RegDB directory `root`."""
    numbers = (file.stem.rpartition("_")[2] for file in root.glob("idx/train_visible_*.txt"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def read_regdb(root: Path, config: DataConfig) -> ImageTable:
    """Lists the images in `idx/{train,test}_{visible,thermal}_<config.trial>.txt`."""
    trials = list_regdb_trials(root)
    if trials and config.trial not in trials:
        raise InputError(f"{root} has no trial {config.trial}. It has {', '.join(map(str, trials))}.")
    return ImageTable.from_rows(
        Row(path, identity, modality, modality == "thermal", split)
        for split in ("train", "test")
        for modality in ("visible", "thermal")
        for path, identity in _read_index(root, f"{split}_{modality}_{config.trial}.txt").items()
    )


def read_sysu(root: Path, config: DataConfig) -> ImageTable:
    """Lists `cam<1..6>/<identity>/*` for the identities in `exp/`. The "val" identities are trained on."""
    missing = [f"cam{camera}" for camera in "123456" if not (root / f"cam{camera}").is_dir()]
    if missing:
        raise InputError(f"{root} lacks {', '.join(missing)}.")
    return ImageTable.from_rows(
        Row(path, identity, camera, camera in "36", split)
        for name, split in (("train", "train"), ("val", "train"), ("test", "test"))
        for identity in _read_identities(root / "exp" / f"{name}_id.txt")
        for camera in "123456"
        for path in find_image_files(root / f"cam{camera}" / identity)
    )


def read_llcm(root: Path, config: DataConfig) -> ImageTable:
    """Lists the training images in `idx/train_{vis,nir}.txt`, and `test_{vis,nir}/cam<1..9>/<identity>/*`."""
    rows = []
    for modality, infrared in (("vis", False), ("nir", True)):
        index = _read_index(root, f"train_{modality}.txt")
        rows += [Row(path, identity, "", infrared, "train") for path, identity in index.items()]
        rows += [
            Row(path, identity, camera, infrared, "test")
            for identity in _read_identities(root / "idx" / "test_id.txt")
            for camera in "123456789"
            for path in find_image_files(root / f"test_{modality}" / f"cam{camera}" / identity)
        ]
    return ImageTable.from_rows(rows)


def _read_text(file: Path) -> str:
    with open_text(file) as stream:
        return stream.read()


def _read_index(root: Path, name: str) -> dict[str, str]:
    """Maps each path in lines of `<path> <label>` to its identity: the directory, as labels restart in each file."""
    file = root / "idx" / name
    identity_by_path: dict[str, str] = {}
    identity_by_label: dict[int, str] = {}
    for line_number, line in enumerate(_read_text(file).splitlines(), 1):
        fields = line.strip().rsplit(maxsplit=1)
        if not fields:
            continue
        if len(fields) != 2 or not re.fullmatch(r"\d{1,18}", fields[1]):
            raise InputError(f"{file}, line {line_number}: expected an image path and a label; got {line[:200]!r}.")
        path, label = resolve_listed_path(root, fields[0]), int(fields[1])
        identity = identity_by_path[path] = parse_identity(os.path.basename(os.path.dirname(path)))
        if identity_by_label.setdefault(label, identity) != identity:
            raise InputError(
                f"{file}, line {line_number}: label {label} is used for the directories {identity_by_label[label]} "
                f"and {identity}. Each identity requires one directory."
            )
    if not identity_by_path:
        raise InputError(f"{file} lists no images.")
    return identity_by_path


def _read_identities(file: Path) -> list[str]:
    """Reads comma-separated numbers as sorted four-digit directory names."""
    numbers = re.findall(r"[^,\s]+", _read_text(file))
    if not numbers or not all(re.fullmatch(r"\d{1,18}", number) for number in numbers):
        raise InputError(f"{file} must contain identity numbers, separated by commas.")
    return sorted({f"{int(number):04d}" for number in numbers})


def create_sysu_protocols(table: ImageTable, config: DataConfig) -> list[EvaluationProtocol]:
    """Returns all and indoor search, single- and multi-shot, also with `config.official_galleries` if it is set."""
    queries, visible = table.get_indices("test", True), table.get_indices("test", False)
    permutations = _read_official_permutations(config.official_galleries) if config.official_galleries else None
    protocols = []
    for shot_count, shot_name in ((1, "single"), (10, "multi")):
        for scene, cameras in _SYSU_GALLERY_CAMERAS.items():
            indices = visible[np.isin(table.camera[visible], cameras)]
            draws = {"community": _draw_community_galleries(table, indices, shot_count)}
            if permutations is not None:
                draws["official"] = _select_official_galleries(table, indices, shot_count, permutations)
            protocols += [
                EvaluationProtocol(f"{scene} search, {shot_name}-shot, {draw}", "sysu", queries, galleries)
                for draw, galleries in draws.items()
            ]
    return protocols


def create_llcm_protocols(table: ImageTable, config: DataConfig) -> list[EvaluationProtocol]:
    """Returns both directions, each with ten single-shot galleries."""
    return [
        protocol._replace(galleries=_draw_community_galleries(table, protocol.galleries[0], 1))
        for protocol in create_bidirectional_protocols(table, protocol="llcm")
    ]


def _group_by_identity_and_camera(table: ImageTable, indices: np.ndarray) -> dict[tuple[str, str], list[int]]:
    """Returns the groups in sorted order, each sorted by path."""
    groups: dict[tuple[str, str], list[int]] = {}
    for index in sorted(indices, key=lambda index: (table.identity[index], table.camera[index], table.path[index])):
        groups.setdefault((table.identity[index], table.camera[index]), []).append(index)
    return groups


def _draw_community_galleries(table: ImageTable, indices: np.ndarray, shot_count: int) -> list[np.ndarray]:
    """Reproduces the draw in most papers' code, which seeds Python's generator with the gallery's number."""
    groups = list(_group_by_identity_and_camera(table, indices).values())

    def draw_gallery(rng: random.Random) -> np.ndarray:
        # sample(group, 1) consumes the same random numbers as their choice(group).
        return np.array([index for group in groups for index in rng.sample(group, min(shot_count, len(group)))], int)

    return [draw_gallery(random.Random(seed)) for seed in range(_GALLERY_COUNT)]


def _read_official_permutations(file: str) -> np.ndarray:
    import scipy.io

    try:
        return scipy.io.loadmat(file)["rand_perm_cam"]
    except Exception as error:  # On a damaged file, SciPy's parser raises types that share no base class.
        raise InputError(f"{file} is not SYSU-MM01's rand_perm_cam.mat: {error}") from error


def _select_official_galleries(
    table: ImageTable, indices: np.ndarray, shot_count: int, permutations: np.ndarray
) -> list[np.ndarray]:
    galleries = []
    for (identity, camera), group in _group_by_identity_and_camera(table, indices).items():
        try:
            index_by_number = {int(Path(table.path[index]).stem): index for index in group}
            numbers = permutations[int(camera) - 1, 0][int(identity) - 1, 0]
            galleries.append(
                [[index_by_number[number] for number in numbers[trial, :shot_count]] for trial in range(_GALLERY_COUNT)]
            )
        except (LookupError, ValueError) as error:
            raise InputError(
                f"The images in cam{camera}/{identity} are not those of the official galleries."
            ) from error
    return list(np.concatenate(galleries, 1))
