"""The paper's equations and schedule, repaired only where they cannot work as printed. See docs/model.md."""

from hos_jax import ops
from hos_jax.recipes.definition import Equations, FieldValues, Recipe, Schedule, create_epoch_phase


def compute_paper_rate(epoch: int) -> float:
    """Returns the fraction of the peak rate: a warm-up over 10 epochs, then a tenth from 20 and a hundredth from 50."""
    if epoch < 20:
        return min(1.0, (epoch + 1) / 10)
    return 0.1 if epoch < 50 else 0.01


PAPER_SCHEDULE = Schedule("paper", (create_epoch_phase(120, compute_paper_rate, {}),))

# ResNet-18, with a batch, schedule and augmentation for 2 CPU cores.
SMALL_RESNET_VALUES: FieldValues = {
    "weights": "timm/resnet18.tv_in1k",
    "model.backbone": "resnet18",
    "model.height": 128,
    "model.width": 64,
    "model.stretch_contrast": True,
    "model.hyperedges": 32,
    "model.metric_channels": 32,
    "augment.padding": 3,
    "augment.erase": 0.0,
    "augment.invert": 0.5,
    "augment.fold": 0.4,
    "augment.gamma": 2.0,
    "data.people": 16,
    "data.images_per_person": 1,
    "optimizer.kind": "adamw",
    "optimizer.schedule": "cosine",
    "optimizer.steps": 200,
    "optimizer.learning_rate": 5e-3,
    "optimizer.backbone_rate": 0.15,
    "optimizer.weight_decay": 0.05,
}

# The schema's defaults are the paper's values, so the full size changes none.
PAPER = Recipe(
    "paper",
    Equations(
        gated=True,
        whiten_per_image=True,
        compute_incidence=ops.step_incidence,
        learn_edge_weights=True,
        normalize_attention=True,
        subtract_cutoff=True,
        pool=ops.gem,
        centre_distance=ops.scaled_l1,
    ),
    # A few hundred steps cannot train the narrow stripe heads, so the small size takes the joint head and its losses.
    small_values={
        **SMALL_RESNET_VALUES,
        "model.head": "joint",
        "model.stripes": 8,
        "model.embedding_size": 1024,
        "loss.label_smoothing": 0.1,
        "loss.contrastive_weight": 1.0,
        "augment.kind": "gray",
        "augment.adaptive": True,
        "optimizer.learning_rate": 2e-3,
        "optimizer.backbone_rate": 0.25,
    },
)
