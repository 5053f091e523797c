"""Every field of a run's config. The defaults are the paper's; docs/configuration.md explains each field.

Field names are on disk. A new field needs a default that keeps the earlier behaviour.
"""

# ruff: noqa: RUF009 (the _declare functions return dataclasses.field values)

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ish_jax.io.errors import InputError

LAYOUTS = ("regdb", "sysu", "llcm", "vcm", "bupt", "custom", "tfds", "synthetic")

# A bundled value's name or a user's object. Flags are parsed by the annotation, and can only give a name.
if TYPE_CHECKING:
    NameOrObject = Any
else:
    NameOrObject = str


def _declare_choice(default: str, *others: str, extensible: bool = False, host: bool = False) -> Any:
    """Declares a field with named values. An `extensible` one also takes a user's own object."""
    return field(default=default, metadata={"choices": (default, *others), "extensible": extensible, "host": host})


def _declare_range(default: float, low: float, high: float = math.inf, host: bool = False) -> Any:
    """Declares a number between `low` and `high`. A `host` field has no effect on the compiled training step."""
    return field(default=default, metadata={"range": (low, high), "host": host})


def _declare_host_text(default: str) -> Any:
    return field(default=default, metadata={"host": True})


class _Section:
    """A dataclass that a config file may modify, until `freeze_config` marks it."""

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__dict__.get("_frozen"):
            raise dataclasses.FrozenInstanceError(f"Cannot set {name} of a frozen config. Use replace_fields.")
        if name not in self.__dataclass_fields__:  # type: ignore[attr-defined]
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        super().__setattr__(name, tuple(value) if isinstance(value, list) else value)


@dataclass(frozen=True)
class LossTerm:
    """A user's term of the loss, for `loss.terms`.

    Attributes:
        name: The term's key in the logs.
        function: Maps the batch's `LossInputs` to a scalar.
        weight: The term's factor in the total.
    """

    name: str
    function: Callable[[Any], Any]
    weight: float = 1.0


@dataclass(unsafe_hash=True)
class ModelConfig(_Section):
    """The network. Stage 1 is the backbone's stem."""

    recipe: NameOrObject = _declare_choice("paper", "release", "strong", extensible=True)
    backbone: NameOrObject = _declare_choice(
        "resnet50", "resnet18", "resnet10", "vit_small", "vit_base", extensible=True
    )
    channels: int = _declare_range(64, 4)  # the ResNet stem's width; a ViT attention head's width
    height: int = _declare_range(256, 32, 1024)
    width: int = _declare_range(128, 16, 1024)
    stretch_contrast: bool = False
    insert_after: int = _declare_range(4, 1)  # the stage that SLE, HSL and CFL follow
    sle: bool = True
    conv_blocks: int = _declare_range(3, 1)
    transformer_blocks: int = _declare_range(2, 1)
    hypergraph: bool = True
    whitening: bool = True
    hyperedges: int = _declare_range(256, 1)
    metric_channels: int = _declare_range(128, 1)  # of Psi and Lambda
    incidence_threshold: float = 1.0  # tau
    fusion: str = _declare_choice("attention", "addition", "concatenation", "none")
    fuse_across: str = _declare_choice("both", "modalities", "ranges")
    attention_cutoff: float = _declare_range(1.3, 0)  # lambda
    stripes: int = _declare_range(6, 0)
    stripe_channels: int = _declare_range(256, 1)
    shared_gem: bool = False
    depth: int = _declare_range(12, 1, 12)  # the number of ViT blocks
    channel_view: bool = True  # whether training also passes a single-channel copy of each visible image
    head: str = _declare_choice("separate", "joint")
    embedding_size: int = _declare_range(0, 0)  # the most values after the fitted projection; 0 fits none


@dataclass(unsafe_hash=True)
class LossConfig(_Section):
    """The terms of the loss and their weights. A term whose weight is 0 is not computed."""

    triplet: str = _declare_choice("hard", "weighted")
    margin: float = _declare_range(0.3, 0)
    mric_sl: bool = True
    mric_mid: bool = True
    mric_vim: bool = True
    identity_weight: float = _declare_range(1.0, 0)
    triplet_weight: float = _declare_range(1.0, 0)
    mric_weight: float = _declare_range(1.0, 0)
    contrastive_weight: float = _declare_range(0.0, 0)
    temperature: float = _declare_range(0.05, 1e-3)  # of the contrastive term
    label_smoothing: float = _declare_range(0.0, 0, 1)
    terms: tuple[LossTerm, ...] = ()


@dataclass(unsafe_hash=True)
class AugmentConfig(_Section):
    """Random changes to training images. `erase`, `invert` and `fold` are probabilities."""

    padding: int = _declare_range(10, 0, 256)
    erase: float = _declare_range(0.5, 0, 1)
    invert: float = _declare_range(0.0, 0, 1)
    fold: float = _declare_range(0.0, 0, 1)  # reflects intensities about a random level
    gamma: float = _declare_range(1.0, 1)  # exponents are drawn between 1 / gamma and gamma
    kind: str = _declare_choice("channel", "gray")
    adaptive: bool = False  # whether `invert`, `fold` and `gamma` apply in full only to thermal cameras


@dataclass(unsafe_hash=True)
class DataConfig(_Section):
    """The dataset, its splits and the batch."""

    layout: str = _declare_choice(*LAYOUTS, host=True)
    root: str = _declare_host_text("")  # or a comma-separated list of datasets, whose layouts are detected
    trial: int = _declare_range(1, 1, host=True)
    people: int = _declare_range(8, 2, host=True)  # P
    images_per_person: int = _declare_range(4, 1)  # K, of each modality
    validation_share: float = _declare_range(0.0, 0, 0.9, host=True)  # of the training identities
    test_share: float = _declare_range(0.3, 0.001, 0.9, host=True)  # of the identities of a dataset without splits
    split_seed: int = _declare_range(0, 0, host=True)
    official_galleries: str = _declare_host_text("")  # SYSU-MM01's rand_perm_cam.mat
    shrink_batch: bool = False  # whether to lower P if there are fewer training identities
    links: str = _declare_host_text("")  # a corrected links.csv
    link_rounds: int = _declare_range(4, 0, host=True)  # how many times tracks without an identity are linked


@dataclass(unsafe_hash=True)
class OptimizerConfig(_Section):
    """The update rule and its schedule."""

    kind: str = _declare_choice("sgd", "adamw")
    schedule: NameOrObject = _declare_choice("paper", "stages", "cosine", extensible=True, host=True)
    epochs: int = _declare_range(120, 1, host=True)  # the schedule stretches to fit
    steps: int = _declare_range(0, 0, host=True)  # if not 0, replaces epochs and min_steps
    learning_rate: float = _declare_range(0.1, 0, host=True)
    backbone_rate: float = _declare_range(0.1, 0)  # a fraction of learning_rate
    weight_decay: float = _declare_range(5e-4, 0)
    min_steps: int = _declare_range(0, 0, host=True)
    frozen_stages: int = _declare_range(0, 0)  # stages 1 to this one keep their initial weights
    stage_decay: float = _declare_range(1.0, 0, 1)  # each stage's rate, as a fraction of the next stage's
    max_gradient_norm: float = _declare_range(0.0, 0)  # 0 does not clip
    fine_tune_rate: float = _declare_range(0.2, 0)  # scales the rate of parameters that come from a trained model
    update_fraction: float = _declare_range(1.0, 0, 1, host=True)  # of the backbone's change that the model keeps


@dataclass(unsafe_hash=True)
class Config(_Section):
    """A whole run."""

    name: str = _declare_host_text("run")
    weights: str = _declare_host_text("timm/resnet50.tv_in1k")  # pretrained weights, a trained model, or "" for none
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    seed: int = _declare_range(0, 0, host=True)
    precision: str = _declare_choice("auto", "float32", "bfloat16", host=True)
    remat: str = _declare_choice("auto", "on", "off", host=True)
    max_steps: int = _declare_range(0, 0, host=True)
    checkpoint_seconds: float = _declare_range(600.0, 0, host=True)
    validations: int = _declare_range(10, 1, host=True)  # how many times validation identities are scored


def iterate_fields(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field]]:
    """Yields the dotted name, value and declaration of each field of a config or of one section."""
    for declaration in dataclasses.fields(config):
        value = getattr(config, declaration.name)
        if isinstance(value, _Section):
            yield from iterate_fields(value, f"{prefix}{declaration.name}.")
        else:
            yield prefix + declaration.name, value, declaration


def replace_fields[Section](config: Section, values: Mapping[str, Any]) -> Section:
    """Returns a modifiable copy of a config or section with new `values`, such as {"model.sle": False}.

    Raises:
        InputError: A key of `values` names no field.
    """
    current = {name: value for name, value, _ in iterate_fields(config)}
    if unknown := values.keys() - current.keys():
        raise InputError(f"The config has no field {min(unknown)}.")

    def copy_section(section: Any, prefix: str) -> Any:
        arguments = {}
        for declaration in dataclasses.fields(section):
            name, value = prefix + declaration.name, getattr(section, declaration.name)
            is_section = isinstance(value, _Section)
            arguments[declaration.name] = copy_section(value, f"{name}.") if is_section else values.get(name, value)
        return type(section)(**arguments)

    return copy_section(config, "")


def freeze_config(config: Config) -> Config:
    """Returns a copy of `config` whose fields cannot be set."""
    frozen = replace_fields(config, {})
    for section in (*vars(frozen).values(), frozen):
        if isinstance(section, _Section):
            vars(section)["_frozen"] = True
    return frozen


def reset_host_fields(config: Config) -> Config:
    """Returns a frozen copy with defaults in the fields that do not affect the compiled step, for use as its key."""
    defaults = {name: field.default for name, _, field in iterate_fields(config) if field.metadata.get("host")}
    return freeze_config(replace_fields(config, defaults))


def check_config(config: Config) -> None:
    """Raises an `InputError` that lists every field of `config` with an invalid value."""
    problems = []
    for name, value, declaration in iterate_fields(config):
        metadata = declaration.metadata
        is_user_object = metadata.get("extensible") and dataclasses.is_dataclass(value)
        if "choices" in metadata and not is_user_object and value not in metadata["choices"]:
            problems.append(f"{name} is {value!r}; choose from {', '.join(metadata['choices'])}")
        if "range" in metadata:
            low, high = metadata["range"]
            if not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                problems.append(f"{name} is {value}; it must be {bounds}")
    if config.model.channels % 4:
        problems.append(f"model.channels is {config.model.channels}; the four attention heads need a multiple of 4")
    if config.model.fuse_across == "ranges" and config.model.fusion != "none" and not config.model.sle:
        problems.append("model.fuse_across is 'ranges', but without model.sle there is only one range")
    if not all(isinstance(term, LossTerm) for term in config.loss.terms):
        problems.append("loss.terms must hold hos_jax.LossTerm values, from the config file that defines them")
    if problems:
        raise InputError("Bad config: " + "; ".join(problems) + ".")
