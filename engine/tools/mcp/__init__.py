"""MCP servers as tools, over stdio or streamable HTTP, through the official SDK."""
