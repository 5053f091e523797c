"""Search over binary codes, and its scores."""

DEFAULT_SHORTLIST = 200  # Defined here so that a command's --help can show it without importing NumPy.
