"""A model's files, configs, tokenizer and weights, as small lazy objects."""
