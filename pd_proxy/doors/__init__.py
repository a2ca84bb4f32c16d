"""How the workers of several front doors hear each other. It knows nothing of what they share."""
