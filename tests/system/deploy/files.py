"""Where the deployment files are, and the programs that check them."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
MONITORING = DEPLOY / "monitoring"
MANUAL = ROOT / "docs" / "deploy.md"


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def manifests(kind):
    return {
        manifest["metadata"]["name"]: manifest
        for path in sorted((DEPLOY / "kubernetes").glob("*.yaml"))
        for manifest in yaml.safe_load_all(path.read_text())
        if manifest["kind"] == kind
    }


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result
