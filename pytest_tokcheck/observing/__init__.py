"""What several checks derive from a model."""
