"""A trained model that turns images into unit vectors."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax.errors import FlaxError
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from hos_jax.config import ModelConfig, Reference, freeze_config, get_equations, replace_fields, serialize_config
from hos_jax.data.augment import normalize_pixels, stretch_contrast
from hos_jax.data.table import is_infrared
from hos_jax.inference.onnx import check_int8_extra
from hos_jax.inference.pretrained import ensure_pretrained_model
from hos_jax.inference.storage import (
    COLUMN_WEIGHTS,
    PART_NORMS,
    PROJECTION,
    StoredModel,
    read_model,
    resolve_model_path,
)
from hos_jax.model.backbones import get_backbone
from hos_jax.model.backbones.interface import Backbone, get_maps, replace_maps
from hos_jax.model.layers import BATCH_STATS, ExecutionConfig
from hos_jax.model.network import TRAINING_ONLY_NAMES, HOSNet, Variables
from hos_jax.ops.device import select_compute_policy
from hos_jax.ops.normalization import l2_normalize, normalize_parts
from hos_jax.parallel.mesh import AXIS, create_mesh, replicate
from hos_jax.recipes import Recipe
from ish_jax.io.errors import InputError
from ish_jax.io.images import ImageSource, create_decode_error, decode_images, list_image_sources

# What a fingerprint covers besides the weights. Other fields, if they have these values, are implied by the weights.
_FINGERPRINT_FIELDS = ("recipe", "height", "width", "stretch_contrast", "insert_after", "incidence_threshold")
# For a backbone that embeds a batch in one part. Larger batches leave a CPU's cache, and waste more on padding.
_UNCHUNKED_CPU_BATCH_SIZE = 16
_PRECISIONS = ("auto", "float32", "bfloat16", "int8")
_FORMAT_1_BACKBONES = ("resnet50", "resnet18", "resnet10")


@functools.cache
def _get_backend_process_id() -> int:
    """Returns the id of the process that created the first `Model`, and so started JAX's threads."""
    return os.getpid()


def select_inference_variables(stored: StoredModel) -> Variables:
    """Returns the variables of `stored` without the modules that only training uses."""
    variables = flatten_dict(stored.variables)
    return unflatten_dict({path: value for path, value in variables.items() if TRAINING_ONLY_NAMES.isdisjoint(path)})


def preprocess_pixels(config: ModelConfig, pixels: Array) -> Array:
    """Returns uint8 images (B, H, W, 3) as the network's input."""
    return normalize_pixels(stretch_contrast(pixels) if config.stretch_contrast else pixels)


def embed_pixels(network: HOSNet, variables: Variables, pixels: Array, infrared: Array | bool, flip: bool) -> Array:
    """Embeds images.

    Args:
        network: The network, not in training mode.
        variables: Its variables, with the projection if the model has one.
        pixels: (B, H, W, 3) uint8, of the model's size.
        infrared: The modality of all the images.
        flip: Whether to average with the mirror images' embeddings.

    Returns:
        (B, dimension) float32 unit vectors.
    """
    images = preprocess_pixels(network.config, jnp.concatenate([pixels, pixels[:, :, ::-1]]) if flip else pixels)
    features: Any = network.apply(variables, images, infrared, method="extract_features")
    if COLUMN_WEIGHTS in variables.get(PROJECTION, ()):
        features = replace_maps(features, get_maps(features) * variables[PROJECTION][COLUMN_WEIGHTS][:, None])
    outputs: Any = network.apply(variables, features, method="apply_heads")
    views = l2_normalize(outputs.embedding.astype(jnp.float32)).reshape(1 + flip, len(pixels), -1)
    return _project_embeddings(variables, views.sum(0), infrared)


def _project_embeddings(variables: Variables, embeddings: Array, infrared: Array | bool) -> Array:
    embeddings = l2_normalize(embeddings)
    if PROJECTION not in variables:
        return embeddings
    if PART_NORMS in variables[PROJECTION]:
        embeddings = normalize_parts(embeddings, variables[PROJECTION][PART_NORMS])
    mean, kernel = variables[PROJECTION]["mean"], variables[PROJECTION]["kernel"]
    return l2_normalize(jnp.matmul(embeddings - jnp.where(infrared, mean[1], mean[0]), kernel, precision="highest"))


@functools.partial(jax.jit, static_argnames=("network", "mesh", "flip"))
def _embed_sharded(
    mesh: Mesh, network: HOSNet, variables: Variables, pixels: Array, infrared: bool, flip: bool
) -> Array:
    replicated_spec, batch_spec = PartitionSpec(), PartitionSpec(AXIS)
    embed = functools.partial(embed_pixels, network, flip=flip)
    in_specs = (replicated_spec, batch_spec, replicated_spec)
    mapped = jax.shard_map(embed, mesh=mesh, in_specs=in_specs, out_specs=batch_spec, check_vma=False)
    return mapped(variables, pixels, infrared)


@functools.partial(jax.jit, static_argnames="network")
def _prepare_kernels(network: HOSNet, variables: Variables) -> Any:
    images = jnp.zeros((1, network.config.height, network.config.width, 3), jnp.float32)
    return network.apply(variables, images, False, method="embed", mutable="prepared")[1]


class Model:
    """A trained network, which `load` returns.

    Attributes:
        stored: The content of the model file.
        directory: The directory of that file, which also holds its thresholds; None for a model in memory.
        height: The height that images are resized to.
        width: The width that images are resized to.
        precision: `float32`, `bfloat16` or `int8`.
    """

    def __init__(self, stored: StoredModel, precision: str = "auto", directory: epath.Path | None = None) -> None:
        self.stored, self.directory = stored._replace(config=freeze_config(stored.config)), directory
        config = self.stored.config
        get_backbone(config.model), get_equations(config.model.recipe)  # raise if the model needs a user's code
        self.height, self.width = config.model.height, config.model.width
        if precision == "auto" and config.precision == "float32":  # so that the run's scores repeat
            precision = "float32"
        if precision not in _PRECISIONS:
            raise InputError(f"precision is {precision!r}; choose from {', '.join(_PRECISIONS)}.")
        if precision == "int8":
            check_int8_extra()
        policy = select_compute_policy("float32" if precision == "int8" else precision)
        self.network = HOSNet(ExecutionConfig(policy=policy), config.model, stored.num_classes)
        self.precision = "int8" if precision == "int8" else policy.precision
        self._int8_graphs: dict[bool, Any] = {}  # compiled, by `flip`
        self._mesh, self._backend_process_id = create_mesh(jax.local_devices()), _get_backend_process_id()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.stored, self.precision, self.directory)

    @functools.cached_property
    def _variables(self) -> Variables:
        variables = replicate(select_inference_variables(self.stored), self._mesh)
        if all(value.ndim != 4 for value in jax.tree.leaves(variables)):  # only convolutions have prepared kernels
            return variables
        try:
            return {**variables, **_prepare_kernels(self.network, variables)}
        except FlaxError as error:  # Format 1 has no digest that would have detected this.
            raise InputError(f"The model is damaged: its weights do not match its config. {error}") from error

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that models with the same embeddings share, such as a run and its export. Indexes store it."""
        config = serialize_config(self.stored.config.model)
        config["incidence_threshold"] = float(config["incidence_threshold"])
        variables = sorted(flatten_dict(select_inference_variables(self.stored)).items())
        description: list[Any] = [config[name] for name in _FINGERPRINT_FIELDS]
        if config["backbone"] not in _FORMAT_1_BACKBONES or config["head"] != "separate":
            description += [config[name] for name in ("backbone", "head", "stripes")]
            description += [[path, value.shape] for path, value in variables]
        digest = hashlib.sha256(json.dumps(description).encode())
        for _, value in variables:
            digest.update(np.ascontiguousarray(value, "<f4").data)
        return digest.hexdigest()[:16]

    @property
    def dimension(self) -> int:
        """The number of values in an embedding."""
        variables = self.stored.variables
        if PROJECTION in variables:
            return variables[PROJECTION]["kernel"].shape[1]
        return sum(len(norm["mean"]) for norm in variables[BATCH_STATS]["heads"].values())

    def create_plain_embedding(self, flip: bool) -> Callable[[Array, Array], Array]:
        """Returns `embed_pixels` as a function of `pixels` and `infrared`, in float32 and with no device's forms."""
        network = HOSNet(ExecutionConfig(), self.stored.config.model, self.stored.num_classes)
        variables = jax.tree.map(jnp.asarray, select_inference_variables(self.stored))
        return functools.partial(embed_pixels, network, variables, flip=flip)

    def embed(self, images: Iterable[ImageSource] | ImageSource, modality: str, flip: bool = True) -> np.ndarray:
        """Embeds images of any size.

        Args:
            images: One or more paths, PIL images or arrays. Arrays are (H, W) or (H, W, 3) in RGB order, so convert
                OpenCV's BGR first.
            modality: `visible` or `infrared`.
            flip: Whether to average each embedding with its mirror image's.

        Returns:
            (images, dimension) float32 unit vectors.

        Raises:
            InputError: An image cannot be read. The message names all such images.
        """
        sources, infrared = list_image_sources(images), is_infrared(modality)

        def iterate_pixels() -> Iterator[np.ndarray]:
            results = decode_images(sources, self.height, self.width)
            for result in results:
                if isinstance(result, str):
                    raise create_decode_error([result, *(other for other in results if isinstance(other, str))])
                yield result

        return self.embed_decoded(iterate_pixels(), len(sources), infrared, flip)

    def embed_decoded(
        self, images: Iterable[np.ndarray], max_count: int, infrared: bool, flip: bool = True
    ) -> np.ndarray:
        """Returns the embeddings, (images, dimension), of up to `max_count` uint8 images of the model's size."""
        embeddings, count = np.empty((max_count, self.dimension), np.float32), 0
        for batch in self.embed_batches(images, max_count, infrared, flip):
            embeddings[count : count + len(batch)] = batch
            count += len(batch)
        return embeddings[:count]

    def embed_batches(
        self, images: Iterable[np.ndarray], max_count: int, infrared: bool, flip: bool
    ) -> Iterator[np.ndarray]:
        """Yields the embeddings of uint8 images batch by batch. `max_count` sets one batch size, to compile once."""
        if os.getpid() != self._backend_process_id:
            raise InputError(
                "JAX deadlocks in a forked process. Use multiprocessing's 'spawn' or 'forkserver' start method."
            )
        if self.precision == "int8":
            yield from (outputs[0] for outputs in self._compile_int8(flip).iterate_outputs(images, infrared))
            return
        device_count, images = self._mesh.size, iter(images)
        policy = self.network.execution.policy
        max_size = max(1, policy.batch_pixels // (self.height * self.width * (1 + flip)))
        if policy.cpu_forms and not get_backbone(self.network.config).high_resolution_stages:
            max_size = min(max_size, _UNCHUNKED_CPU_BATCH_SIZE)
        sufficient_size = next(4**power for power in itertools.count() if device_count * 4**power >= max_count)
        batch_size = device_count * min(max_size, sufficient_size)
        pending: list[tuple[Array, int]] = []
        while (batch := list(itertools.islice(images, batch_size))) or pending:
            if batch:
                pixels = np.stack(batch + batch[-1:] * (batch_size - len(batch)))
                result = _embed_sharded(self._mesh, self.network, self._variables, pixels, infrared, flip)
                pending.append((result, len(batch)))
            if len(pending) > 1 or not batch:  # one batch runs while the next is decoded
                embeddings, count = pending.pop(0)
                yield np.asarray(embeddings)[:count]

    def _compile_int8(self, flip: bool) -> Any:
        from hos_jax.inference.onnx import embedding, quantization, runtime

        if flip not in self._int8_graphs:
            graph = embedding.create_embedding_graph(self.create_plain_embedding(flip), self.height, self.width)
            quantization.quantize_graph(graph)
            self._int8_graphs[flip] = runtime.CompiledGraph(graph)
        return self._int8_graphs[flip]


def load(
    run: str | os.PathLike | None = None,
    precision: str = "auto",
    *,
    backbone: Backbone | None = None,
    recipe: Recipe | None = None,
) -> Model:
    """Opens a trained model, or the pretrained default.

    Args:
        run: A run directory, an export, a model file or `hf://owner/name`. None gives the default model, which needs no
            training, and downloads DINOv2-small on first use.
        precision: `auto`, `float32`, `bfloat16`, or `int8`, which runs on the CPU and needs the extra `int8`.
        backbone: The model's backbone, if it is not a bundled one.
        recipe: The model's recipe, if it has equations of its own.

    Returns:
        The model.

    Raises:
        InputError: The file is missing or damaged, or it needs another `backbone` or `recipe`.

    Examples:
        >>> import numpy as np
        >>> import hos_jax
        >>> model = hos_jax.load()  # or hos_jax.load("runs/demo")
        >>> images = np.random.default_rng(0).integers(0, 256, (2, 128, 64, 3), np.uint8)
        >>> model.embed(images, "visible").shape
        (2, 1152)
    """
    path = resolve_model_path(ensure_pretrained_model() if run is None else run)
    stored = read_model(path)
    for field, value in (("backbone", backbone), ("recipe", recipe)):
        if value is None:
            continue
        reference = getattr(stored.config.model, field)
        if not isinstance(reference, Reference) or reference.name != value.name:
            stored_name = getattr(reference, "name", reference)
            raise InputError(f"{path} has model.{field}={stored_name!r}; got {field}={value.name!r}.")
        stored = stored._replace(config=replace_fields(stored.config, {f"model.{field}": value}))
    return Model(stored, precision, path if path.is_dir() else path.parent)
