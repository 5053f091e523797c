"""The on-disk dataset layouts. A new layout is a module here, an entry in `LAYOUTS` and a name in the config schema."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hos_jax.config import DataConfig
from hos_jax.data import synthetic
from hos_jax.data.layouts import benchmarks, custom, prepared, video
from hos_jax.data.table import Dataset, EvaluationProtocol, ImageTable, create_bidirectional_protocols


def _create_default_protocols(table: ImageTable, config: DataConfig) -> list[EvaluationProtocol]:
    return create_bidirectional_protocols(table)


class Layout(NamedTuple):
    """How a dataset is found, listed and scored.

    Attributes:
        description: Where the dataset comes from and what it contains, for the message that it is missing.
        marker: A relative path whose existence identifies the layout, or "".
        read: Lists the dataset at an absolute root, without protocols.
        create_protocols: Creates the protocols of the test split.
    """

    description: str
    marker: str
    read: Callable[[str, DataConfig], Dataset]
    create_protocols: Callable[[ImageTable, DataConfig], list[EvaluationProtocol]] = _create_default_protocols


def _create_reader(read_table: Callable[[Path, DataConfig], ImageTable]) -> Callable[[str, DataConfig], Dataset]:
    """Adapts a function that lists local files to `Layout.read`."""

    def read(root: str, config: DataConfig) -> Dataset:
        return Dataset(root, config.layout, read_table(Path(root), config), [], synthetic.is_synthetic(Path(root)))

    return read


def _read_synthetic(root: str, config: DataConfig) -> Dataset:
    return _create_reader(benchmarks.read_regdb)(str(synthetic.ensure_demo_dataset()), config)


# `detect_layout` takes the first marker that exists, so LLCM's precedes RegDB's.
LAYOUTS = {
    "tfds": Layout(prepared.DESCRIPTION, "dataset_info.json", lambda root, _: prepared.read_prepared_dataset(root)),
    "sysu": Layout(
        benchmarks.SYSU_DESCRIPTION, "exp", _create_reader(benchmarks.read_sysu), benchmarks.create_sysu_protocols
    ),
    "llcm": Layout(
        benchmarks.LLCM_DESCRIPTION,
        "idx/test_id.txt",
        _create_reader(benchmarks.read_llcm),
        benchmarks.create_llcm_protocols,
    ),
    "regdb": Layout(benchmarks.REGDB_DESCRIPTION, "idx", _create_reader(benchmarks.read_regdb)),
    "vcm": Layout(
        video.VCM_DESCRIPTION, "info/track_test_info.txt", _create_reader(video.read_vcm), video.create_vcm_protocols
    ),
    "bupt": Layout(
        video.BUPT_DESCRIPTION, "data_paths.json", _create_reader(video.read_bupt), video.create_bupt_protocols
    ),
    "custom": Layout(custom.DESCRIPTION, "", _create_reader(lambda root, _: custom.read(root))),
    "synthetic": Layout("", "", _read_synthetic),
}
