"""What an operator sees: logs, metrics, recent figures and traces."""
