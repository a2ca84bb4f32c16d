"""The endpoints behind a proxy: their state, their ranks, and the probes that watch them."""
