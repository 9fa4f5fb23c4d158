"""A model's replies: what it generates for one, and the way back from that text to an OpenAI message."""
