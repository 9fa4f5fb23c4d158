"""The conversation type, its examples, and the reader of requests."""
