import sys

from lockstep_cli.cli import main

sys.exit(main())
