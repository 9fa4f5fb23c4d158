"""Open a model's tokenizer, behind one interface."""
