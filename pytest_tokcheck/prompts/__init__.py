"""From a request to its prompt, with any renderer, and what those prompts show of the chat format."""
