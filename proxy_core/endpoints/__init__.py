"""The engines behind a proxy: their health, their load, and who gets the next request."""
