"""Record what tools reply, and replay it without them."""
