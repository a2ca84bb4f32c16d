"""One request's way through the front door.

`handle` checks the request, and starts a `Generation` for it. That runs one `Attempt` after
another until there is an answer. Start reading at `Attempt.run`, in attempt.py.
"""
