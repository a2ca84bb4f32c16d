"""Reading keys, so that no comment, placeholder or empty value can become one."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from proxy_core.config.values import mistakes_in
from proxy_core.errors import describe
from proxy_core.exchange.client_keys import LabelledKey, label_of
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
# A label is never taken from a comment, which may hold an old key.
_WITH_LABEL = re.compile(r"(?:(.*)\s)?label=(.*)")
_LABEL = re.compile(r"[\w.@-]{1,40}", re.ASCII)


def api_key(text: str) -> str:
    """A key that we send to others."""
    if not (text.strip().isascii() and text.strip().isprintable()):
        raise ValueError("the key has characters that an HTTP header cannot carry")
    return text.strip()


def client_key(text: str) -> str:
    """A key that lets others in."""
    return _secret(api_key(text))


def labelled_key(text: str) -> str:
    """A client's key, which may be followed by ` label=NAME`."""
    if not (found := _WITH_LABEL.fullmatch(text.strip())):
        # This takes a while, and the result is kept. So a reload does it here, in its thread.
        label_of(key := client_key(text))
        return key
    key, label = client_key(found[1] or ""), found[2]
    if not _LABEL.fullmatch(label):
        raise ValueError("a label has 1 to 40 letters, digits and characters from `_.@-`")
    return LabelledKey(key, label)


def check_labels(keys: Collection[str], all_keys: Collection[str]) -> None:
    """`keys` are one tenant's. Raises ValueError, which quotes neither a key nor a label."""
    if len(set(map(label_of, set(keys)))) < len(set(keys)):
        raise ValueError("two keys have the same label")
    for key in keys:
        if isinstance(key, LabelledKey) and (key.label in all_keys or key in key.label):
            raise ValueError("a label is shown to all who read the logs, so it cannot hold a key")


def cluster_key(text: str) -> ClusterKey:
    return ClusterKey.derive(_secret(text.strip()))


def read_key_file(path: Path, convert: Callable[[str], str] = client_key) -> list[str]:
    """Return the key on each line that has one. Raises ValueError, which never quotes a key."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {describe(error)}") from None
    except ValueError:
        raise ValueError(f"{path} must be UTF-8, with one key on each line") from None
    return read_keys(text, str(path), convert)


def read_keys(lines: str, where: str, convert: Callable[[str], str]) -> list[str]:
    keys = []
    for number, line in enumerate(lines.split("\n"), 1):
        if not (text := _COMMENT_IN_FILE.sub("", line).strip()):
            continue
        with mistakes_in(f"{where}, line {number}"):
            keys.append(key := convert(text))
            if _NO_KEY.search(key):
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
