"""The objective, optimiser, step and loop of training."""
