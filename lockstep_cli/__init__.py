"""The operator's `lockstep` command."""
