"""The deployments of one front door: choosing one, wiring its parts, and remembering its state."""
