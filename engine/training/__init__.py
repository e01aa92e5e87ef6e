"""Make training data from searches, and fine-tune on it."""
