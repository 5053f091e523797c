"""Helpers of the commands at the top of the package that depend on its models and indexes."""
