"""Image encoders, which turn images into feature vectors."""
