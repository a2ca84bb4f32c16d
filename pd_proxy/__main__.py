import sys

from pd_proxy.cli import main

sys.exit(main())
