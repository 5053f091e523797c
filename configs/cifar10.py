"""Image Set Hashing on CIFAR-10: 195 training, 100 query and 1,577 database sets of 25 to 50 GIST vectors.

    python -m ish_jax.train --config=configs/cifar10.py [--config.data.source=CLASS_DIRECTORIES]

Variants: `:ablation` (each kernel alone, no outer loop), `:small` (sets of 3 to 8) and `:unseen` (train on five
classes, search the other five). Costs and scores are in docs/ish-results.md.
"""

from ish_jax.config import Config, DataConfig
from ish_jax.io.errors import InputError

TABLE_1 = {
    "ISH": {8: 0.2822, 12: 0.3069, 24: 0.3159, 32: 0.3292, 48: 0.3334},
    "HER": {8: 0.2284, 12: 0.2672, 24: 0.2772, 32: 0.2937, 48: 0.3154},
}


def get_config(variant: str = "") -> Config:
    data = DataConfig(source="cifar10")
    compare: tuple[str, ...]
    match variant:
        case "":
            compare = ("auto", "mean-ridge", "mean-itq", "ksh", "klsh", "ssh", "itq", "sh", "lsh")
            return Config(data, learner="paper", compare=compare, printed=TABLE_1)
        case "ablation":
            compare = ("paper-structural", "paper-statistical")
            return Config(data, learner="paper-no-loop", compare=compare, bits=(8, 48))
        case "small":
            data.min_size, data.max_size = 3, 8
            return Config(data, compare=("paper", "mean-ridge", "mean-itq"))
        case "unseen":
            data.held_out_classes = 5
            return Config(data, compare=("auto-unseen", "mean-itq"))
    raise InputError(f"The variants are ablation, small and unseen; got {variant!r}.")
