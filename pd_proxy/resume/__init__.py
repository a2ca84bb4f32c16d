"""Continuing a cut stream on another decoder, so that the client sees one reply.

1. While a stream runs, a `Transcript` notes each event's token ids, and what they showed.
2. After a cut, `plan_resume` works out from which id the reply can go on.
3. The prompt and those ids are sent as a new prompt, which `continuation` builds.
4. A `Splice` checks how the new leg starts, and makes its events look like the first leg's.
"""
