"""Print the label under which logs and the status show a client's key."""

import argparse
import getpass
import sys

from proxy_core.config.help import introduce
from proxy_core.config.keys import labelled_key, read_keys
from proxy_core.errors import StartupError
from proxy_core.exchange.client_keys import label_of

_INTRODUCTION = """\
Read keys from standard input, one on each line as in a key file, and print
their labels in the same order. No proxy is asked.

Example:
  lockstep key-label < search.keys"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "< FILE", _INTRODUCTION)


def run(_: argparse.Namespace) -> None:
    try:
        text = getpass.getpass("Key: ") if sys.stdin.isatty() else sys.stdin.read()
        keys = read_keys(text.removeprefix("\ufeff"), "standard input", labelled_key)
    except ValueError as error:
        raise StartupError(str(error)) from None
    for key in keys:
        print(label_of(key))
