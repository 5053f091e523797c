"""A self-contained HTML report of a run's scores, worst queries and training curves, and its figures as files."""
