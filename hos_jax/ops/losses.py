"""Eq. 8 to 14: cross-entropy, triplet losses and the modality-range identity-centre contrastive (MRIC) loss."""

import itertools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Integer, Shaped

from hos_jax.ops.arrays import InputArray, Scalar, ScalarInput
from hos_jax.ops.groups import MIDDLE_OF, SOURCES, Group
from hos_jax.ops.normalization import l2_normalize, safe_sqrt

Distance = Callable[[Array], Array]  # maps differences [..., D] to their norms [...]


def gather_batch(x: Shaped[InputArray, "B *rest"], axis_name: str | None) -> Shaped[Array, "_ *rest"]:
    """Concatenates the local batches of all devices.

    Args:
        x: This device's shard, shape `[B, ...]`.
        axis_name: The mapped axis, or `None` on one device.

    Returns:
        The global batch, shape `[device_count * B, ...]`.
    """
    return jnp.asarray(x) if axis_name is None else lax.all_gather(x, axis_name, tiled=True)


def cross_entropy(
    logits: Float[InputArray, "B *classifiers L"],
    labels: Integer[InputArray, " B"],
    axis_name: str | None = None,
    label_smoothing: float = 0.0,
) -> Scalar:
    """Computes the identity classification loss of Eq. 14, in float32.

    Args:
        logits: Shape `[B, L]`, or `[B, S, L]` for one classifier on each stripe.
        labels: Class indices, shape `[B]`.
        axis_name: The mapped axis to average over as well.
        label_smoothing: The probability mass that each target spreads evenly over all classes.

    Returns:
        The softmax cross-entropy, summed over classifiers and averaged over samples.

    Examples:
        >>> round(cross_entropy(jnp.zeros((1, 2)), jnp.array([0])).item(), 3)
        0.693
    """
    import optax  # Search does not need it, and starts faster without.

    logits = jnp.asarray(logits, jnp.float32).reshape(len(labels), -1, logits.shape[-1])
    targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=jnp.float32)[:, None]
    loss = (
        optax.losses.softmax_cross_entropy(logits, optax.losses.smooth_labels(targets, label_smoothing)).sum(1).mean()
    )
    return loss if axis_name is None else lax.pmean(loss, axis_name)


def cross_modal_contrast(
    visible: Float[InputArray, "B D"],
    infrared: Float[InputArray, "B D"],
    labels: Integer[InputArray, " B"],
    temperature: ScalarInput = 0.05,
    axis_name: str | None = None,
) -> Scalar:
    """Computes the InfoNCE loss between modalities, on cosine similarities.

    Args:
        visible: Embeddings, shape `[B, D]`.
        infrared: Embeddings of the same identities in the same order, shape `[B, D]`.
        labels: Identities, shape `[B]`. All images of an identity in the other modality are positives.
        temperature: The divisor of the similarities.
        axis_name: The mapped axis whose devices also supply positives and negatives.

    Returns:
        The mean over both directions of the cross-entropy with a uniform distribution on the positives.

    Examples:
        >>> round(cross_modal_contrast(jnp.eye(2), jnp.eye(2), jnp.array([0, 1]), temperature=1.0).item(), 3)
        0.313
    """
    first, second = (gather_batch(l2_normalize(x.astype(jnp.float32)), axis_name) for x in (visible, infrared))
    all_labels = gather_batch(labels, axis_name)
    logits = jnp.matmul(first, second.T, precision="highest") / temperature
    log_probabilities = (jax.nn.log_softmax(logits, 0) + jax.nn.log_softmax(logits, 1)) / 2
    return -log_probabilities.mean(1, where=all_labels[:, None] == all_labels).mean()


def hard_triplet(
    features: Float[InputArray, "B D"],
    labels: Integer[InputArray, " B"],
    margin: ScalarInput = 0.3,
    axis_name: str | None = None,
) -> Scalar:
    """Computes the batch-hard triplet loss on Euclidean distances (Hermans et al. 2017), in float32.

    Args:
        features: Shape `[B, D]`.
        labels: Identities, shape `[B]`.
        margin: The distance by which each anchor's hardest negative should exceed its hardest positive.
        axis_name: The mapped axis whose devices also supply anchors, positives and negatives.

    Returns:
        The mean hinge loss over anchors.

    Examples:
        >>> hard_triplet(jnp.array([[0.0], [1.0]]), jnp.array([0, 1]), margin=1.5).item()
        0.5
    """
    distances, positive_mask = _compute_pairwise_distances(features, labels, axis_name)
    hardest_positive = jnp.where(positive_mask, distances, 0).max(1)
    hardest_negative = jnp.where(positive_mask, jnp.inf, distances).min(1)
    return jax.nn.relu(hardest_positive - hardest_negative + margin).mean()


def weighted_triplet(
    features: Float[InputArray, "B D"], labels: Integer[InputArray, " B"], axis_name: str | None = None
) -> Scalar:
    """Computes the squared, softmax-weighted triplet loss of CAJ (Ye et al. 2021), in float32.

    Args:
        features: Shape `[B, D]`.
        labels: Identities, shape `[B]`.
        axis_name: The mapped axis whose devices also supply anchors, positives and negatives.

    Returns:
        The mean over anchors of `softplus(sign(d) * min(d ** 2, 88))`, where `d` is the weighted distance to the
        positives minus that to the negatives.
    """
    distances, positive_mask = _compute_pairwise_distances(features, labels, axis_name)
    weights = jax.nn.softmax(distances, where=positive_mask) - jax.nn.softmax(-distances, where=~positive_mask)
    difference = (weights * distances).sum(1)
    return jax.nn.softplus(jnp.sign(difference) * jnp.minimum(jnp.square(difference), 88)).mean()


def _compute_pairwise_distances(features: InputArray, labels: InputArray, axis_name: str | None) -> tuple[Array, Array]:
    """Returns the Euclidean distances within the global batch, and the mask of pairs with equal labels."""
    features, labels = gather_batch(features.astype(jnp.float32), axis_name), gather_batch(labels, axis_name)
    # Pooled features have a large common mean, which would cause cancellation in the expansion below.
    features -= lax.stop_gradient(features.mean(0))
    gram = jnp.matmul(features, features.T, precision="highest")
    squared_norms = jnp.diagonal(gram)
    return safe_sqrt(squared_norms[:, None] + squared_norms - 2 * gram), labels[:, None] == labels


def scaled_l1(difference: Float[InputArray, "*batch D"]) -> Float[Array, "*batch"]:
    """Computes the L1 norm divided by `sqrt(D)`, which has the scale of the L2 norm.

    Args:
        difference: Vectors, shape `[..., D]`.

    Returns:
        Norms, shape `[...]`. The gradient at 0 is 0, whereas that of `jnp.abs` is 1.
    """
    return (jnp.sign(difference) * difference).sum(-1) / difference.shape[-1] ** 0.5


def l2(difference: Float[InputArray, "*batch D"]) -> Float[Array, "*batch"]:
    """Computes the L2 norm.

    Args:
        difference: Vectors, shape `[..., D]`.

    Returns:
        Norms, shape `[...]`. The gradient at 0 is 0.
    """
    return safe_sqrt(jnp.square(difference).sum(-1))


def identity_centres(embeddings: Float[InputArray, "*batch K D"]) -> Float[Array, "*batch D"]:
    """Computes the identity centres of Eq. 8.

    Each L2-normalized embedding is weighted by the softmax of its total similarity to the identity's K embeddings.

    Args:
        embeddings: The embeddings of each identity, shape `[..., K, D]`.

    Returns:
        L2-normalized centres, shape `[..., D]`.

    Examples:
        >>> identity_centres(jnp.ones((8, 4, 16))).shape
        (8, 16)
    """
    normalized = l2_normalize(embeddings)
    total_similarity = (normalized * normalized.sum(-2, keepdims=True)).sum(-1, keepdims=True)
    return l2_normalize((jax.nn.softmax(total_similarity, axis=-2) * normalized).sum(-2))


def centre_contrast(
    first: Float[InputArray, "*batch P D"], second: Float[InputArray, "*batch P D"], distance: Distance = scaled_l1
) -> Float[Array, "*batch"]:
    """Computes the contrastive loss of Eq. 10 between two sets of identity centres.

    Args:
        first: L2-normalized centres, shape `[..., P, D]`.
        second: The centres of the same identities in the same order, shape `[..., P, D]`.
        distance: The norm of the difference between an identity's two centres: `scaled_l1` or `l2`.

    Returns:
        The InfoNCE loss in both directions plus the distance, shape `[...]`. It is averaged over identities, as in the
        paper's Listing 1.

    Examples:
        >>> centres = jnp.eye(2)
        >>> bool(centre_contrast(centres, centres) < centre_contrast(centres, centres[::-1]))
        True
    """
    first, second = jnp.asarray(first), jnp.asarray(second)
    similarity = jnp.matmul(first, second.mT, precision="highest")
    log_partitions = jax.nn.logsumexp(similarity, -1) + jax.nn.logsumexp(similarity, -2)
    return (log_partitions - 2 * (first * second).sum(-1) + distance(first - second)).mean(-1)


def mric_terms(
    embeddings: Mapping[Group, Float[InputArray, "B D"]],
    images_per_person: int,
    distance: Distance = scaled_l1,
    axis_name: str | None = None,
) -> dict[str, Scalar]:
    """Computes the three terms of the MRIC loss, whose sum is Eq. 13.

    Args:
        embeddings: The embeddings of each feature group, shape `[B, D]`, with the K samples of an identity adjacent.
            A model without long-range or middle features omits those groups, and their pairs contribute 0.
        images_per_person: K.
        distance: See `centre_contrast`.
        axis_name: The mapped axis to gather the global batch from.

    Returns:
        Scalars under the keys `mric_sl` (Eq. 9, between modalities within each range), `mric_mid` (Eq. 11, between
        middle features) and `mric_vim` (Eq. 12, between the visible, infrared and middle centres).

    Raises:
        ValueError: If `images_per_person` does not divide the global batch size.

    Examples:
        >>> groups = {Group.SHORT_VISIBLE: jnp.eye(4), Group.SHORT_INFRARED: jnp.eye(4)}
        >>> list(mric_terms(groups, images_per_person=2))
        ['mric_sl', 'mric_mid', 'mric_vim']
    """
    source_groups = [group for group in SOURCES if group in embeddings]
    middle_groups = [group for group in MIDDLE_OF.values() if group in embeddings]
    groups = source_groups + middle_groups
    stacked = gather_batch(jnp.stack([embeddings[group] for group in groups], 1), axis_name)
    batch_size, _, dimension = stacked.shape
    if batch_size % images_per_person:
        raise ValueError(f"images_per_person={images_per_person} does not divide the batch size {batch_size}.")
    by_identity = stacked.swapaxes(0, 1).reshape(len(groups), -1, images_per_person, dimension)
    centres = dict(zip(groups, identity_centres(by_identity), strict=True))
    visible = [centres[group] for group in source_groups if not group.infrared]
    infrared = [centres[group] for group in source_groups if group.infrared]
    middle = [centres[group] for group in middle_groups]
    merged = [l2_normalize(jnp.stack(members).mean(0)) for members in (visible, infrared, middle) if members]

    def sum_contrasts(pairs: list[tuple[Array, Array]]) -> Array:
        if not pairs:
            return jnp.zeros((), stacked.dtype)
        first, second = map(jnp.stack, zip(*pairs, strict=True))
        return centre_contrast(first, second, distance).sum()

    return {
        "mric_sl": sum_contrasts(list(zip(visible, infrared, strict=True))),
        "mric_mid": sum_contrasts(list(itertools.combinations(middle, 2))),
        "mric_vim": sum_contrasts(list(itertools.combinations(merged, 2))),
    }
