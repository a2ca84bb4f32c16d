"""The one clock of both proxies. A test puts its own in place, to fire timers without waiting.

Call it as `clock.now()`. The event loop's time will not do: it stands still during a turn, even if
the process is frozen meanwhile.
"""

import time

now = time.monotonic
