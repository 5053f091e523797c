"""The paper's experiments: protocols, baselines, and the table and plots of their scores."""
