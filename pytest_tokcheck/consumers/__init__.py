"""What really reads a model folder, run without the weights: its class, processor, PEFT and sentence-transformers."""
