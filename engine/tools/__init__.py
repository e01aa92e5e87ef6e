"""Tool sources, and the toolbox that routes a call to its tool."""
