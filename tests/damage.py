"""Random damage for the tests of stored formats."""

import numpy as np


def damage_bytes(content, rng, limit=None):
    """Truncates `content`, or changes 1 or 64 of its bytes, at a random offset below `limit`."""
    offset = rng.integers(limit or len(content))
    byte_count = rng.choice([0, 1, 1, 64])
    if byte_count == 0:
        return content[:offset]
    damaged = np.frombuffer(content, np.uint8).copy()
    region = damaged[offset : offset + byte_count]
    region ^= 1 << rng.integers(0, 8, len(region), np.uint8)
    return damaged.tobytes()
