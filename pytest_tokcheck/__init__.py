"""Checks for the layer between text and a language model. docs/api.md lists what is public."""
