"""Only a supervisor runs this. The argument is the descriptor of the worker's `Control`."""

import sys

from pd_proxy.workers.worker import work
from proxy_core.server import process

sys.exit(process.run_to_end("pd-proxy", work(int(sys.argv[1]))))
