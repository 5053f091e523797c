"""Whether a batch suits the devices: their number and their memory."""

import jax
import psutil

from hos_jax.config import Config, DataConfig
from hos_jax.model.backbones import get_backbone
from hos_jax.ops.device import ComputePolicy
from ish_jax.io.errors import InputError


def describe_devices(policy: ComputePolicy) -> str:
    """Returns the devices and the precision as text, such as `8 x NVIDIA H100 (gpu) in bfloat16`."""
    device = jax.devices()[0]
    kind = device.device_kind if device.device_kind == device.platform else f"{device.device_kind} ({device.platform})"
    processes = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {kind}{processes} in {policy.precision}"


def needs_remat(config: Config, policy: ComputePolicy, device_count: int) -> bool:
    """Returns whether to recompute activations: under `auto`, if they would take over half of a device's memory."""
    if config.remat != "auto":
        return config.remat == "on"
    model, pair_count = config.model, config.data.people * config.data.images_per_person // device_count
    value_count = pair_count * model.height * model.width * model.channels * get_backbone(model).activations_per_pixel
    device_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    available_bytes = device_bytes or psutil.virtual_memory().total // jax.local_device_count()
    return value_count * policy.activation_dtype.itemsize > available_bytes / 2


def check_batch(data: DataConfig, device_count: int) -> None:
    """Raises an `InputError` with the nearest valid batches if `device_count` does not divide the batch size."""
    if data.people * data.images_per_person % device_count == 0:
        return
    candidates = range(2, data.people + device_count + 1)
    valid = [count for count in candidates if count * data.images_per_person % device_count == 0]
    smaller, larger = [n for n in valid if n < data.people], [n for n in valid if n > data.people]
    nearest = smaller[-1:] + larger[:1]
    message = (
        f"A batch of {data.people} people x {data.images_per_person} images does not divide among {device_count} "
        f"devices. The nearest that do: {' or '.join(f'--config.data.people={count}' for count in nearest)}."
    )
    if device_count > 32:
        message += " For 64 or 128 devices, add :pod to the config."
    raise InputError(message)
