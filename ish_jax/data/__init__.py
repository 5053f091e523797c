"""Point sets: validation of API input, sampling, and reading from files."""
