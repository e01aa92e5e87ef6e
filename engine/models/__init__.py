"""Things that turn a request into a completion."""
