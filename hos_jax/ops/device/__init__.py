"""The only code that depends on the device. Each form is tested against the plain one."""

from hos_jax.ops.device.policy import FLOAT32, ComputePolicy, select_compute_policy

__all__ = ["FLOAT32", "ComputePolicy", "select_compute_policy"]
