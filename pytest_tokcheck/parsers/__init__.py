"""Try the parsers of vLLM and SGLang on a model's replies."""
