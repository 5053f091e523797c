from .data.reading import read_sets
from .encoders.dinov2 import Dinov2Encoder
from .encoders.images import image_features
from .learners.hasher import SetHasher
from .retrieval.code_index import CodeIndex, Matches
from .retrieval.metrics import score
from .retrieval.reranking import RankedMatches
from .set_index import SetIndex

__all__ = [
    "CodeIndex",
    "Dinov2Encoder",
    "Matches",
    "RankedMatches",
    "SetHasher",
    "SetIndex",
    "image_features",
    "read_sets",
    "score",
]
