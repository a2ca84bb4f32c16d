"""What priorities, weights and pre-emption gain, and what they cost."""
