"""Running a chat template: the sandbox, and what rendering shows about it."""
