"""The report as one HTML page that needs no other file and no network."""

from engine.evaluation.page.document import render

__all__ = ["render"]
