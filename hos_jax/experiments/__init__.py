"""The paper's tables as lists of config changes, and the code that trains, times and prints their rows."""
