"""A demo of Image Set Hashing that downloads nothing: sets of 2 to 4 of scikit-learn's handwritten digits.

python -m ish_jax.train --config=digits
"""

from ish_jax.config import Config, DataConfig


def get_config() -> Config:
    return Config(
        DataConfig(source="digits", train_sets=100, database_sets=500, min_size=2, max_size=4, pool_shares=(2, 1, 3)),
        compare=("paper", "mean-ridge", "mean-itq", "ksh", "klsh", "ssh", "itq", "sh", "lsh"),
        bits=(8, 24, 48),
        seeds=3,
    )
