"""The commands that watch and steer running proxies."""
