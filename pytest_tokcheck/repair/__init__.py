"""Find the edits that mend a model, and prove them harmless."""
