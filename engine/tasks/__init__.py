"""Built-in suites and their exact scorers."""
