"""The demo suite: a small depot's tools, questions about it, and a pack with examples."""
