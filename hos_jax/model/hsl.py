"""High-order structure learning (HSL): the whitened hypergraph of Eq. 2 to 4."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from hos_jax import ops
from hos_jax.config import ModelConfig
from hos_jax.model import initializers
from hos_jax.model.layers import Conv, Dense, Layer
from hos_jax.recipes import Equations


class Whitening(Layer):
    """Eq. 2 on nodes (B, N, C)."""

    per_image: bool

    @nn.compact
    def __call__(self, nodes: Array) -> Array:
        node_count, channels = nodes.shape[1:]
        gamma = self.param("gamma", initializers.constant(1.0), (node_count, 1) if self.per_image else (channels,))
        beta = self.param("beta", initializers.constant(0.0), (node_count, channels) if self.per_image else (channels,))
        if self.per_image:
            whitened = ops.whiten(nodes, gamma, beta, ops.whitening_group_size(node_count, channels))
        else:
            whitened = ops.whiten_channels(nodes, *self.compute_moments(nodes, unbiased=False), gamma, beta)
        return self.cast_activations(whitened)


class Hypergraph(Layer):
    """Eq. 2 to 4 on maps (B, H, W, C). It sows `incidence`, (B, H, W, M)."""

    config: ModelConfig
    equations: Equations

    @nn.compact
    def __call__(self, maps: Array) -> Array:
        config, execution, equations = self.config, self.execution, self.equations
        batch_size, channels = len(maps), maps.shape[-1]
        nodes = whitened = maps.reshape(batch_size, -1, channels)
        if config.whitening:
            whitened = Whitening(execution, equations.whiten_per_image, name="whitening")(nodes)

        # Per-image whitening leaves each image with mean 0, so Lambda then reads the features before it.
        mean = (nodes if equations.whiten_per_image else whitened).mean(1, dtype=jnp.float32)
        omega = Conv(execution, config.hyperedges, 7, use_bias=True, name="omega")(whitened.reshape(maps.shape))
        scores = ops.incidence_scores(
            Dense(execution, config.metric_channels, name="psi")(whitened),
            Dense(execution, config.metric_channels, name="metric")(mean),
            omega.reshape(batch_size, -1, config.hyperedges),
        )
        incidence = equations.compute_incidence(scores, config.incidence_threshold)
        self.sow("intermediates", "incidence", incidence.reshape(*maps.shape[:3], -1))

        if equations.learn_edge_weights:
            edge_weights = jnp.exp(self.param("log_edge_weights", initializers.constant(0.0), (config.hyperedges,)))
        else:
            edge_weights = jnp.ones(config.hyperedges, jnp.float32)
        theta = self.param("theta", initializers.XAVIER_NORMAL, (channels, channels))
        branch = ops.hypergraph_convolution(whitened, incidence, edge_weights, theta, execution.policy)
        branch = branch.reshape(maps.shape)
        return maps + self.apply_gate(branch) if equations.gated else self.add_bias(maps + branch)
