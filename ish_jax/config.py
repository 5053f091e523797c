"""The settings of `python -m ish_jax.train`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ish_jax.cli.config_files import load_config_file

BUNDLED = ("cifar10", "digits", "video")


@dataclass
class DataConfig:
    """The data, and how it is split into training, query and database sets."""

    # If sampled: "digits", a TensorFlow Datasets name, or a directory of class directories. Otherwise: see `read_sets`.
    source: str = ""
    sampled: bool = True  # Whether sets are sampled from each class's images. False if the source is already in sets.
    features: str = "gist"
    train_sets: int = 195
    query_sets: int = 100
    database_sets: int = 1577  # If not sampled, the database is all remaining sets.
    min_size: int = 25
    max_size: int = 50
    pool_shares: tuple[int, ...] = (2, 1, 9)  # The ratio of each class's training, query and database images.
    held_out_classes: int = 0  # The number of classes to search. Training uses the others. 0 uses all for both.
    stills: bool = False  # ISH⁰: the q side and the queries are single images.


@dataclass
class Config:
    """An experiment: the data, the methods, and the code lengths and seeds to score them with."""

    data: DataConfig = field(default_factory=DataConfig)
    learner: str = "auto"  # The method that is saved, and is the first row of the table.
    compare: tuple[str, ...] = ("mean-itq", "mean-ridge")
    bits: tuple[int, ...] = (8, 12, 24, 32, 48)
    curve_bits: int = 24  # The nearest length in `bits` is plotted.
    seeds: int = 5
    printed: dict[str, dict[int, float]] = field(default_factory=dict)  # The paper's mAP by method and length.


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """Loads a config file or a bundled config, such as `cifar10:small`, and applies `--config.field=value` flags."""
    return load_config_file(name, overrides, Config, BUNDLED)
