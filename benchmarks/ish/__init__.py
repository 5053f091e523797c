"""Speed and memory of Image Set Hashing: `python -m benchmarks.ish --help`."""
