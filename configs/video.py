"""Image Set Hashing on your own face videos, under the paper's Big Bang Theory protocol.

    python -m ish_jax.train --config=configs/video.py --config.data.source=TRACKS

TRACKS is a .npz or CSV file of labelled sets, or directories PERSON/TRACK/FRAME, which get the paper's block DCT.
150 sets train each side, 100 are queries and the rest are the database. `:stills` is the paper's ISH⁰.
The printed rows are the paper's scores on its own videos; they do not compare with scores on yours.
"""

from ish_jax.config import Config, DataConfig
from ish_jax.io.errors import InputError

BITS = (8, 16, 32, 64, 128)
TABLE_2 = {
    "ISH": (0.5018, 0.5592, 0.5864, 0.6007, 0.6280),
    "ISH0": (0.4833, 0.5279, 0.5359, 0.5501, 0.5712),
    "HER": (0.4606, 0.5049, 0.5227, 0.5490, 0.5539),
    "MM-NN": (0.3752, 0.3955, 0.4664, 0.5124, 0.4922),
    "DBC": (0.4489, 0.4495, 0.4235, 0.4005, 0.3867),
}


def get_config(variant: str = "") -> Config:
    if variant not in ("", "stills"):
        raise InputError(f"The only variant is stills; got {variant!r}.")
    return Config(
        DataConfig(sampled=False, features="dct", train_sets=300, stills=variant == "stills"),
        learner="paper",
        compare=("auto", "mean-ridge", "mean-itq", "ksh", "ksh-points", "klsh", "ssh", "itq", "sh", "lsh"),
        bits=BITS,
        curve_bits=128,
        printed={f"{name} on BBT": dict(zip(BITS, row, strict=True)) for name, row in TABLE_2.items()},
    )
