"""HTTP services as tools, through their OpenAPI 3.0 or 3.1 specs."""
