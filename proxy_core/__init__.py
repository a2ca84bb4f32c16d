"""What both proxies share: members, the relay, and serving."""
