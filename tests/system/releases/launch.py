"""Run a proxy from a given source tree: `python launch.py DIRECTORY PACKAGE FLAG...`.

The working tree is installed in the same environment, so an import could fall back on it without
notice. On its way out, the process therefore prints the file of every module that it has loaded.
"""

import json
import runpy
import sys

sys.path[0], package = sys.argv.pop(1), sys.argv.pop(1)
try:
    runpy.run_module(package, run_name="__main__")
finally:
    files = {name: getattr(module, "__file__", None) for name, module in sys.modules.items()}
    print(json.dumps(files))
