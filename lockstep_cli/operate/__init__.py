"""The commands for running proxies: `lockstep status` and `lockstep drain`."""
