"""Running a trace through the routing policies, in a model of the engines."""
