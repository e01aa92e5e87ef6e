"""Find the few APIs that a question needs."""
