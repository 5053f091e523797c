"""The network and the four training phases of the authors' released code. See docs/model.md."""

from jax import Array

from hos_jax import ops
from hos_jax.recipes.definition import Equations, Recipe, Schedule, create_epoch_phase
from hos_jax.recipes.paper import SMALL_RESNET_VALUES, compute_paper_rate

_WITHOUT_CFL = {
    "model.fusion": "none",
    "model.shared_gem": False,
    "loss.mric_sl": False,
    "loss.mric_mid": False,
    "loss.mric_vim": False,
}
_WITHOUT_HSL = _WITHOUT_CFL | {"model.hypergraph": False}
_BACKBONE_ONLY = _WITHOUT_HSL | {"model.sle": False, "model.stripes": 0, "loss.triplet": "weighted"}

RELEASE_SCHEDULE = Schedule(
    "stages",
    (
        create_epoch_phase(100, compute_paper_rate, _BACKBONE_ONLY),
        create_epoch_phase(60, compute_paper_rate, _WITHOUT_HSL),
        create_epoch_phase(50, lambda epoch: 0.1 if epoch < 30 else 0.01, _WITHOUT_CFL),
        create_epoch_phase(20, lambda _: 0.01, {}),
    ),
)


def _compute_incidence(scores: Array, _threshold: float) -> Array:
    return ops.magnitude_incidence(scores)


RELEASE = Recipe(
    "release",
    Equations(
        gated=False,
        whiten_per_image=False,
        compute_incidence=_compute_incidence,
        learn_edge_weights=False,
        normalize_attention=False,
        subtract_cutoff=False,
        pool=ops.offset_gem,
        centre_distance=ops.l2,
        backbone_rate_prefixes=("short_range", "hypergraph/whitening"),
    ),
    values={"model.height": 288, "model.width": 144, "optimizer.schedule": "stages", "optimizer.epochs": 230},
    # Without gates, the modules must be added one phase at a time.
    small_values={**SMALL_RESNET_VALUES, "optimizer.schedule": "stages", "optimizer.epochs": 120},
)
