"""The equations of HOS-Net as pure functions.

Each function works under `jit`, `vmap`, `grad` and `pmap`, and accepts JAX or NumPy arrays. A function that needs the
global batch takes `axis_name`, the name of the mapped axis that the batch is sharded over (`None` on one device).

Shape annotations use these axis names, and the tests check them at run time::

    *batch  any number of leading axes, including none
    B       samples in the local batch
    H, W    height and width of a feature map
    N       nodes, which are the H * W positions of a feature map
    C       channels of a feature map
    O       output channels
    G       channels in one whitening group
    R       channels of the hypergraph's metric space (`model.metric_channels`)
    M       hyperedges
    S       horizontal stripes
    D       embedding dimension
    L       classes, one for each training identity
    P       identities in the global batch
    K       images of each identity in each modality
"""

from hos_jax.ops.alignment import align, attention, prune_attention
from hos_jax.ops.groups import Group
from hos_jax.ops.hypergraph import (
    hypergraph_convolution,
    incidence_scores,
    magnitude_incidence,
    step_incidence,
    whiten,
    whiten_channels,
    whitening_group_size,
)
from hos_jax.ops.losses import (
    centre_contrast,
    cross_entropy,
    cross_modal_contrast,
    hard_triplet,
    identity_centres,
    l2,
    mric_terms,
    scaled_l1,
    weighted_triplet,
)
from hos_jax.ops.pooling import gem, offset_gem, pool_stripes

__all__ = [
    "Group",
    "align",
    "attention",
    "centre_contrast",
    "cross_entropy",
    "cross_modal_contrast",
    "gem",
    "hard_triplet",
    "hypergraph_convolution",
    "identity_centres",
    "incidence_scores",
    "l2",
    "magnitude_incidence",
    "mric_terms",
    "offset_gem",
    "pool_stripes",
    "prune_attention",
    "scaled_l1",
    "step_incidence",
    "weighted_triplet",
    "whiten",
    "whiten_channels",
    "whitening_group_size",
]
