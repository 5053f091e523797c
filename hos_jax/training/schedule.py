"""Divides a run's steps among the phases of its schedule."""

from collections.abc import Callable
from typing import NamedTuple

from hos_jax.config import Config, Reference, freeze_config, replace_fields
from hos_jax.recipes import SCHEDULES
from ish_jax.io.errors import InputError


class TrainingPhase(NamedTuple):
    """Steps `start` to `stop - 1`, which begin with the previous phase's weights and a new optimizer state."""

    config: Config
    start: int
    stop: int
    compute_rate: Callable[[float], float]

    def compute_learning_rate(self, step: int) -> float:
        """Returns the learning rate of `step`, counted from the start of the run."""
        return self.config.optimizer.learning_rate * self.compute_rate((step - self.start) / (self.stop - self.start))


def create_phases(config: Config, steps_per_epoch: int) -> list[TrainingPhase]:
    """Returns the phases that get at least one step, each with the config that holds during it."""
    optimizer = config.optimizer
    if isinstance(optimizer.schedule, Reference):
        raise InputError(
            f"The schedule {optimizer.schedule.name!r} is not bundled. Use the config file that defines it."
        )
    schedule = SCHEDULES[optimizer.schedule] if isinstance(optimizer.schedule, str) else optimizer.schedule
    step_count = optimizer.steps or max(optimizer.epochs * steps_per_epoch, optimizer.min_steps)
    total_length = sum(phase.length for phase in schedule.phases)
    phases, elapsed_length = [], 0
    for phase in schedule.phases:
        start = step_count * elapsed_length // total_length
        elapsed_length += phase.length
        stop = step_count * elapsed_length // total_length
        if stop > start:
            phase_config = freeze_config(replace_fields(config, phase.values))
            phases.append(TrainingPhase(phase_config, start, stop, phase.compute_rate))
    return phases


def get_last_step(config: Config, steps_per_epoch: int) -> int:
    """Returns the step that the run ends at: the schedule's last, or `max_steps` if that is earlier."""
    scheduled = create_phases(config, steps_per_epoch)[-1].stop
    return min(scheduled, config.max_steps or scheduled)
