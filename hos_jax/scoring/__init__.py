"""Retrieval metrics, re-ranking, and evaluation of a model on a dataset."""
