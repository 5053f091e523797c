"""`SetHasher` and its learners. Each learner returns an encoder: a dataclass of arrays, which is saved by field."""
