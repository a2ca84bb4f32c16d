"""The SGLang family: the routes, replies and hand-off of SGLang 1.0.1."""
