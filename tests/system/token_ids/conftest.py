from tests.system.fleet.conftest import fleet

__all__ = ["fleet"]
