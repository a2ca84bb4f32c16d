"""One request's way through one deployment.

`Dispatcher.serve` checks the request, and starts a `Generation` for it. That runs one attempt
after another until there is an answer. Start reading at `Attempter.attempt`, in attempt.py.

A class that lives for one request takes a `RequestContext`, and a `...Parts` that lists what it
uses of the deployment. fleet/wiring.py puts those together.
"""
