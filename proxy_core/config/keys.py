"""Reading keys, so that no comment, placeholder or empty value can become one."""

import re
from pathlib import Path

from proxy_core.config.values import mistakes_in
from proxy_core.errors import describe
from registry.access import ClusterKey

# What is left where a shell, a template or a person was to put a key in.
_PLACEHOLDER = re.compile(
    r"\$\{|\$\(.*\)|\{\{.*\}\}|^\$(?:[A-Z_][A-Z\d_]*|[a-z\d]+_\w+)$|^%\w+%$|^<.*>$|^(?:\"\"|'')$"
    r"|(?i:^(?:null|none|undefined|todo|(?:change|replace)[-_ ]?me|your[-_ ][\w -]*key[\w -]*)$)"
)
_COMMENT_IN_VALUE = re.compile(r"^#(?:\s|$)|\s#")
_COMMENT_IN_FILE = re.compile(r"(?:^|\s)#.*")
# A title, a rule, or a comment of some other language.
_NO_KEY = re.compile(r"\s|^;|^/[/*]|^\W+$")


def api_key(text: str) -> str:
    """A key that we send to others."""
    if not (text.strip().isascii() and text.strip().isprintable()):
        raise ValueError("the key has characters that an HTTP header cannot carry")
    return text.strip()


def client_key(text: str) -> str:
    """A key that lets others in."""
    return _secret(api_key(text))


def cluster_key(text: str) -> ClusterKey:
    return ClusterKey.derive(_secret(text.strip()))


def read_key_file(path: Path) -> list[str]:
    """Return the key on each line that has one. Raises ValueError, which never quotes a key."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {describe(error)}") from None
    except ValueError:
        raise ValueError(f"{path} must be UTF-8, with one key on each line") from None
    keys = []
    for number, line in enumerate(lines, 1):
        if not (text := _COMMENT_IN_FILE.sub("", line).strip()):
            continue
        with mistakes_in(f"{path}, line {number}"):
            keys.append(client_key(text))
            if _NO_KEY.search(text):
                raise ValueError("write one key without spaces, or begin a comment with #")
    return keys


def _secret(text: str) -> str:
    # An empty key would turn the check off, and usually comes from an unset shell variable.
    if not text:
        raise ValueError("it is empty")
    if _PLACEHOLDER.search(text):
        raise ValueError("it is a placeholder, which anyone can guess; put a real key in its place")
    if _COMMENT_IN_VALUE.search(text):
        raise ValueError("it has a comment in it; give only the key")
    return text
