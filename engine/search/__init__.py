"""One `expand` step, and the strategies that choose where to apply it."""
