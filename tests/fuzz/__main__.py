"""Fuzz one of our parsers with atheris: python -m tests.fuzz TARGET SECONDS."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["proxy_core", "pd_proxy", "registry"]):
    from tests.fuzz.seeds import SEEDS
    from tests.fuzz.targets import TARGETS

name, seconds = sys.argv[1:]
corpus = Path(tempfile.mkdtemp(prefix="lockstep-fuzz-"))
for number, seed in enumerate(SEEDS[name]):
    (corpus / str(number)).write_bytes(seed)
# An input that fails is saved where test_findings.py will find it.
findings = Path(__file__).with_name("findings")
findings.mkdir(exist_ok=True)
flags = [f"-max_total_time={seconds}", "-max_len=2048", f"-artifact_prefix={findings}/{name}-"]
atheris.Setup([sys.argv[0], *flags, str(corpus)], TARGETS[name])
atheris.Fuzz()
