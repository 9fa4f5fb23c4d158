"""Find a model's files, and read what they say."""
