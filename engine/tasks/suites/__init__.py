"""The built-in suites. Their cases and data are made up, so no model can know an answer without a call."""
