"""Lists the commands."""

from ish_jax.cli.command import list_commands

COMMANDS = ("fit", "index", "search", "evaluate", "train")

if __name__ == "__main__":
    list_commands("ish_jax", COMMANDS)
