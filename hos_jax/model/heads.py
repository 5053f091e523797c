"""The heads, which turn the backbone's last features into an embedding and logits."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from hos_jax import ops
from hos_jax.config import ModelConfig
from hos_jax.model import initializers
from hos_jax.model.backbones.interface import Features, TokenGrid, get_maps
from hos_jax.model.layers import BatchNorm, Dense, Layer
from hos_jax.ops.normalization import l2_normalize
from hos_jax.recipes import Equations

# Modules under `heads` whose size is the number of training identities.
CLASSIFIER_NAMES = frozenset({"classifier", "stripe_classifiers"})
COSINE_SCALE = 20.0


class Outputs(NamedTuple):
    """The heads' outputs for B images and L training identities. Logits are None outside training."""

    pooled: Float[Array, "B C"]  # the feature before the neck, for the triplet loss
    embedding: Float[Array, "B D"]  # not yet L2-normalized
    global_logits: Float[Array, "B L"] | None
    stripe_logits: Float[Array, "B S L"] | None

    def mask_logits(self, mask: Array) -> "Outputs":
        """Returns the outputs with a constant logit of 0 for the identities where `mask`, (L,), is False."""
        global_logits, stripe_logits = jax.tree.map(lambda x: x * mask, (self.global_logits, self.stripe_logits))
        return self._replace(global_logits=global_logits, stripe_logits=stripe_logits)


class SeparateHeads(Layer):
    """The authors' heads: a global GeM feature and narrower stripe features, each with its own classifier."""

    config: ModelConfig
    equations: Equations
    num_classes: int

    @nn.compact
    def __call__(self, features: Features) -> Outputs:
        config, execution, maps = self.config, self.execution, get_maps(features)
        batch_size, channels = len(maps), maps.shape[-1]
        power = self.param("gem_power", initializers.constant(3.0), ())
        pooled = self.equations.pool(maps.reshape(batch_size, -1, channels), power)
        neck = BatchNorm(execution, frozen_bias=True, name="neck")(pooled)
        classifier = Dense(execution, self.num_classes, False, initializers.CLASSIFIER, True, name="classifier")
        logits = classifier(neck) if execution.train else None
        if not config.stripes:
            return Outputs(pooled, neck, logits, None)

        if not config.shared_gem:
            power = self.param("stripe_gem_power", initializers.constant(10.0), ())
        stripes = ops.pool_stripes(maps, config.stripes, power, self.equations.pool)
        stripes = StripeDense(execution, config.stripe_channels, True, initializers.KAIMING, name="stripes")(stripes)
        flattened = nn.relu(BatchNorm(execution, name="stripe_norm")(stripes.reshape(batch_size, -1)))
        classifiers = StripeDense(execution, self.num_classes, True, initializers.CLASSIFIER, name="stripe_classifiers")
        stripe_logits = classifiers(flattened.reshape(stripes.shape)) if execution.train else None
        return Outputs(pooled, jnp.concatenate([neck, flattened], -1), logits, stripe_logits)


class StripeDense(Dense):
    """A separate linear map for each stripe, with a float32 result."""

    @nn.compact
    def __call__(self, x: Float[Array, "B S C"]) -> Float[Array, "B S O"]:
        kernel = self.param("kernel", self.kernel_init, (*x.shape[1:], self.features))
        bias = self.param("bias", initializers.constant(0.0), (x.shape[1], self.features))
        return self.execution.policy.matmul(x.swapaxes(0, 1), kernel, float32_output=True).swapaxes(0, 1) + bias


class JointHead(Layer):
    """The global feature and each stripe's mean at full width, with one neck and one cosine classifier."""

    config: ModelConfig
    equations: Equations
    num_classes: int

    @nn.compact
    def __call__(self, features: Features) -> Outputs:
        maps = get_maps(features).astype(jnp.float32)
        parts = [features.tokens[:, 0] if isinstance(features, TokenGrid) else maps.mean((1, 2))]
        if self.config.stripes:
            stripes = ops.pool_stripes(maps, self.config.stripes, 1.0, lambda nodes, _: nodes.mean(-2))
            parts.append(stripes.reshape(len(maps), -1))
        pooled = jnp.concatenate(parts, -1)
        embedding = BatchNorm(self.execution, frozen_bias=True, name="neck")(pooled)
        classifier = CosineClassifier(self.execution, self.num_classes, name="classifier")
        return Outputs(pooled, embedding, classifier(embedding) if self.execution.train else None, None)


class CosineClassifier(Layer):
    """Logits that are the cosine between an embedding and each identity's learned centre, times `COSINE_SCALE`."""

    num_classes: int

    @nn.compact
    def __call__(self, x: Float[Array, "B D"]) -> Float[Array, "B L"]:
        centres = self.param("centres", initializers.CLASS_CENTRES, (self.num_classes, x.shape[-1]))
        return COSINE_SCALE * self.execution.policy.matmul(l2_normalize(x), l2_normalize(centres).T, True)


HEADS: dict[str, type[Layer]] = {"separate": SeparateHeads, "joint": JointHead}
