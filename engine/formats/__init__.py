"""Prompt formats: each renders a request, parses the reply and gives the reply's grammar."""
