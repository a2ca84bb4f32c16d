"""What a front door tells its operator: the status, the metrics, findings and the live page."""
