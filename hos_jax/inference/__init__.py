"""Loading, storing, running and exporting a trained model."""
