"""install.sh puts this in the place of `sgl_kernel`, which has no build for a CPU.

SGLang imports many kernels that it never calls with torch's own attention.
"""

import importlib.abc
import importlib.util
import sys

__path__ = []  # this makes it a package


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise NotImplementedError(f"the kernel {name} has no build for a CPU")

    return kernel


class _EveryModule(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname, path, target=None):
        package, _, rest = fullname.partition(".")
        # If `scalar_type` is missing, SGLang uses a copy of its own.
        if package != __name__ or rest in ("", "scalar_type"):
            return None
        return importlib.util.spec_from_loader(fullname, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_EveryModule())
