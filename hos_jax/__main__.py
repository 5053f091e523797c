"""Lists the commands."""

from ish_jax.cli.command import list_commands

COMMAND_MODULES = (
    "crop",
    "train",
    "evaluate",
    "embed",
    "search.__main__",
    "calibrate",
    "export",
    "table",
    "report.__main__",
    "draw",
    "check",
    "prepare",
    "convert",
)

if __name__ == "__main__":
    list_commands("hos_jax", COMMAND_MODULES)
