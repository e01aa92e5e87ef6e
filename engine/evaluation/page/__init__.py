"""The report: one page that makes no request."""
