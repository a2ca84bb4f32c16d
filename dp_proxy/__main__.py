import sys

from dp_proxy.cli import main

sys.exit(main())
