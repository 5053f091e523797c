"""The tables and sweeps of the paper: the config fields that each row changes, and the scores that it publishes."""

from typing import Any, NamedTuple

from hos_jax.config import Config, iterate_fields, replace_fields
from ish_jax.io.errors import InputError


class Variant(NamedTuple):
    """One row of a table.

    Attributes:
        key: The row's name in `--rows`.
        label: The row's name in the printed table.
        changes: New values by dotted field name, such as `model.sle`.
        sysu: The published "Rank-1 / mAP" for SYSU-MM01's single-shot all search, if any.
        regdb: The published "Rank-1 / mAP" for RegDB from visible to infrared, if any.
    """

    key: str
    label: str
    changes: dict[str, Any]
    sysu: str = ""
    regdb: str = ""

    def apply(self, config: Config) -> Config:
        """Returns a copy of `config` with this row's changes."""
        return replace_fields(config, self.changes)


def find_changes(base_config: Config, config: Config) -> dict[str, Any]:
    """Returns the values of `config` that differ from `base_config`, by dotted field name. `name` is ignored."""
    base_values = {name: value for name, value, _ in iterate_fields(base_config)}
    return {name: value for name, value, _ in iterate_fields(config) if name != "name" and value != base_values[name]}


# The full model's "Rank-1 / mAP" in Tables 1 and A, by layout and protocol name.
PUBLISHED_SCORES = {
    ("regdb", "visible to infrared"): "94.7 / 90.4",
    ("regdb", "infrared to visible"): "93.3 / 89.2",
    ("llcm", "visible to infrared"): "64.9 / 67.9",
    ("llcm", "infrared to visible"): "56.4 / 63.2",
    ("sysu", "all search, single-shot, community"): "75.6 / 74.2",
    ("sysu", "indoor search, single-shot, community"): "84.2 / 86.7",
    ("sysu", "all search, multi-shot, community"): "79.7 / 69.0",
    ("sysu", "indoor search, multi-shot, community"): "89.8 / 83.0",
}


def _enable_modules(*names: str) -> dict[str, Any]:
    """Returns the changes that switch on the named modules and MRIC terms, and switch off the others."""
    return {
        "model.sle": "sle" in names,
        "model.hypergraph": "hsl" in names,
        "model.fusion": "attention" if "cfl" in names else "none",
        **{f"loss.mric_{term}": term in names for term in _MRIC_TERMS},
    }


_MRIC_TERMS = ("sl", "mid", "vim")
_ALL_MODULES = _enable_modules("sle", "hsl", "cfl", *_MRIC_TERMS)
_STRIPES = Variant("stripes", "Baseline + stripes", _enable_modules())
_BASELINE = Variant("1", "Baseline", _enable_modules() | {"model.stripes": 0}, "69.9 / 66.9", "85.0 / 79.1")
_SLE = Variant("2", "+ SLE", _enable_modules("sle"), "71.7 / 69.4", "89.6 / 84.8")
_HSL = Variant("3", "+ SLE + HSL", _enable_modules("sle", "hsl"), "73.3 / 72.4", "92.0 / 87.1")
_CFL = Variant("5", "+ SLE + HSL + CFL", _enable_modules("sle", "hsl", "cfl"), "74.0 / 72.9", "92.7 / 87.8")
_FULL = Variant("7", "HOS-Net", _ALL_MODULES, "75.6 / 74.2", "94.7 / 90.4")

_FUSIONS = [
    Variant(
        f"{fusion}-{across}",
        f"{fusion} across {across}",
        _CFL.changes | {"model.fusion": fusion, "model.fuse_across": across},
        *published_scores,
    )
    for fusion, across, *published_scores in [
        ("addition", "modalities", "72.0 / 71.1", "91.1 / 86.4"),
        ("addition", "ranges", "71.8 / 70.9", "91.3 / 86.6"),
        ("addition", "both", "71.4 / 70.4", "90.5 / 85.8"),
        ("concatenation", "modalities", "71.9 / 70.8", "91.5 / 86.7"),
        ("concatenation", "ranges", "72.3 / 71.1", "92.1 / 87.2"),
        ("concatenation", "both", "72.5 / 71.2", "91.7 / 86.8"),
        ("attention", "modalities", "73.4 / 72.3", "92.3 / 87.4"),
        ("attention", "ranges", "73.6 / 72.4", "92.4 / 87.3"),
        ("attention", "both", "74.0 / 72.9", "92.7 / 87.8"),
    ]
]
_STAGES = [
    Variant(f"stage{stage}", f"after stage {stage}", _ALL_MODULES | {"model.insert_after": stage}, *published_scores)
    for stage, *published_scores in [
        (1, "70.6 / 66.8", "92.5 / 87.4"),
        (2, "71.8 / 68.1", "93.4 / 88.0"),
        (3, "71.2 / 68.9", "93.5 / 88.9"),
        (4, "75.6 / 74.2", "94.7 / 90.4"),
        (5, "72.6 / 71.0", "92.8 / 88.2"),
    ]
]


def _create_sweep(field: str, *values: float) -> list[Variant]:
    return [
        Variant(f"{field}={value}", f"{field} = {value}", _ALL_MODULES | {f"model.{field}": value}) for value in values
    ]


TABLES = {
    "1": [_FULL._replace(changes={})],  # the config as it is
    "2": [
        _BASELINE,
        _STRIPES,
        _SLE,
        _HSL,
        Variant("4", "+ SLE + CFL", _enable_modules("sle", "cfl"), "72.1 / 70.2", "91.6 / 86.5"),
        _CFL,
        Variant("6", "+ SLE + CFL + MRIC", _enable_modules("sle", "cfl", *_MRIC_TERMS), "74.5 / 72.7", "93.2 / 88.4"),
        _FULL,
    ],
    "3": [
        _SLE,
        Variant(
            "unwhitened",
            "+ SLE + hypergraph, no whitening",
            _HSL.changes | {"model.whitening": False},
            "72.5 / 70.3",
            "91.1 / 86.3",
        ),
        _HSL,
    ],
    "4": _FUSIONS,
    "5": [
        _CFL,
        Variant("sl", "+ MRIC's SL", _CFL.changes | {"loss.mric_sl": True}, "74.3 / 73.3", "93.4 / 88.6"),
        Variant("mid", "+ MRIC's MID", _CFL.changes | {"loss.mric_mid": True}, "74.4 / 73.2", "93.3 / 88.3"),
        Variant("sl-mid", "+ MRIC's SL and MID", _ALL_MODULES | {"loss.mric_vim": False}, "75.0 / 73.8", "93.8 / 89.2"),
        _FULL,
    ],
    "C": [_BASELINE, *_STAGES],
    "D": [_BASELINE, _SLE, _HSL, _CFL, _FULL],
    "II": _create_sweep("conv_blocks", 1, 2, 3, 4) + _create_sweep("transformer_blocks", 1, 2, 3, 4),
    "III": _create_sweep("hyperedges", 64, 128, 256, 512)
    + _create_sweep("attention_cutoff", 1.0, 1.1, 1.2, 1.3, 1.4, 1.5),
}
TABLES |= {"A": TABLES["1"], "B": TABLES["4"], "E": TABLES["D"]}  # the same rows, on another dataset or protocol


def select_rows(rows: list[Variant], keys: list[str] | None, baseline_key: str | None = None) -> list[Variant]:
    """Selects rows of a table.

    Args:
        rows: All rows of the table.
        keys: The keys of the rows to select, in order. None selects all.
        baseline_key: The key of a row that is put first if `keys` omits it.

    Returns:
        The distinct selected rows.

    Raises:
        InputError: If a key names no row.
    """
    row_by_key = {row.key: row for row in rows}
    keys = list(dict.fromkeys(keys or row_by_key))
    if baseline_key is not None and baseline_key not in keys:
        keys.insert(0, baseline_key)
    for key in keys:
        if key not in row_by_key:
            raise InputError(f"The table has no row {key!r}. Its rows are {', '.join(map(repr, row_by_key))}.")
    return [row_by_key[key] for key in keys]
