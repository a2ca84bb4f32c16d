"""The front door's settings: its flags, its config file, and what they add up to."""
