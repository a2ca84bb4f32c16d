"""Which endpoints the front door knows, what they serve, and which are taken out."""
