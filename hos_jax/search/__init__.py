"""Finding a person among indexed images or tracklets."""
