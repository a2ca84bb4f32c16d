"""What it costs for several workers and front doors to act as one."""
