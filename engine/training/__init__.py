"""Fine-tune a model on rows or preference pairs."""
