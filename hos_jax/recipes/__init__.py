"""The bundled recipes and schedules. Each is one frozen value, and no other module tests its name."""

from hos_jax.recipes.definition import COSINE_SCHEDULE, Equations, FieldValues, Phase, Recipe, Schedule
from hos_jax.recipes.paper import PAPER, PAPER_SCHEDULE
from hos_jax.recipes.release import RELEASE, RELEASE_SCHEDULE
from hos_jax.recipes.strong import STRONG

RECIPES = {recipe.name: recipe for recipe in (PAPER, RELEASE, STRONG)}
SCHEDULES = {schedule.name: schedule for schedule in (PAPER_SCHEDULE, RELEASE_SCHEDULE, COSINE_SCHEDULE)}

__all__ = [
    "PAPER",
    "RECIPES",
    "RELEASE",
    "SCHEDULES",
    "STRONG",
    "Equations",
    "FieldValues",
    "Phase",
    "Recipe",
    "Schedule",
]
