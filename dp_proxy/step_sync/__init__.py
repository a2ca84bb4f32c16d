"""Step sync: keeping the ranks of a collective from waiting for a rank that has no work.

docs/lockstep.md describes the behaviour. The modules here use these terms:

- A rank *announces* each step. It then blocks until every rank of its group has reached that step.
- A rank is *busy* while it has a real request, which is one from a client. Otherwise it is *empty*.
- To *wake* a rank is to send it a one-token *idle request*, which makes it take a step.
- A *filler* is a long idle request, which keeps an empty rank stepping in `hold` mode.
- A *spare step* is an extra step that some engines take after each request.
- An *echo* is a step that only our own idle requests caused.
- A *peer* is the DP proxy of another node in the same group.
"""
