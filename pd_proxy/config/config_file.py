"""Reading the YAML file that `--config` names. Its keys are flags without their dashes."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from pd_proxy.tenancy.settings import TenantSettings
from proxy_core.config.options import Kind, Option, options_of
from proxy_core.config.values import entry_name, mistakes_in
from proxy_core.endpoints.spec import OPTION
from proxy_core.errors import describe

_DEPLOYMENTS, _TENANTS = "deployments", "tenants"
_VERSION, _OUR_VERSION = "version", "1"
_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_]\w*)\})?", re.ASCII)

Values = dict[str, Any]  # by the names of the options


class ConfigFile(NamedTuple):
    top: Values
    deployments: dict[str, Values]
    tenants: dict[str, Values]


class _AsWritten(SafeConstructor):
    """Keeps every scalar as text, as a flag's is. Otherwise the key `0123` would become 123."""

    def check_mapping_key(
        self, node: Any, key_node: Any, mapping: Any, key: Any, value: Any
    ) -> bool:
        # The library's own message would quote both values, which may be secrets.
        if key in mapping:
            raise ConstructorError(None, None, f"{key} is there twice", key_node.start_mark)
        return True


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _AsWritten.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)


def key_of(name: str) -> str:
    return name.replace("_", "-")


def read(
    path: Path, options: Mapping[str, Option], per_deployment: Collection[str]
) -> ConfigFile | None:
    """Return None for a blank file. Raises ValueError with the mistake's place and likely cure."""
    if (document := _load(path)) is None:
        return None
    top = _mapping(document, "the file")
    if (version := top.pop(_VERSION, _OUR_VERSION)) != _OUR_VERSION:
        raise ValueError(f"{_VERSION}: this release reads {_OUR_VERSION}, not {version!r:.20}")
    if _TENANTS in top and not top[_TENANTS]:
        raise ValueError(f"{_TENANTS}: it has no value")
    own_options = {name: options[name] for name in options if name in per_deployment}
    deployments = _section(top, _DEPLOYMENTS, own_options, options)
    tenants = _section(top, _TENANTS, options_of(TenantSettings), {})
    values = _values(top, options, "", [_DEPLOYMENTS, _TENANTS, _VERSION])
    return ConfigFile(values, deployments, tenants)


def _section(
    top: dict[str, object], section: str, options: Mapping[str, Option], of_top: Collection[str]
) -> dict[str, Values]:
    """Take a mapping of named entries out of `top`."""
    entries, misplaced = {}, {key_of(name) for name in of_top if name not in options}
    for name, keys in _mapping(top.pop(section, None), section).items():
        where = f"{section}.{name}"
        with mistakes_in(section):
            entry_name(name)
        if isinstance(keys, str | list) and name in map(key_of, [*options, *of_top]):
            raise ValueError(
                f"{where}: this is a setting, so indent it under a {section[:-1]}'s name"
            )
        keys = _mapping(keys, where)
        for key in keys.keys() & misplaced:
            raise ValueError(f"{where}.{key}: this is for the whole proxy; move it to the top")
        entries[name] = _values(keys, options, f"{where}.")
    return entries


def _load(path: Path) -> object:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _AsWritten
    try:
        return yaml.load(path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read it: {describe(error)}") from None
    except MarkedYAMLError as error:
        # The whole message quotes the line, which may hold a secret.
        line = (error.problem_mark or error.context_mark).line + 1
        raise ValueError(f"line {line}: {_problem(error)}") from None
    except (YAMLError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not YAML in UTF-8: {str(error).splitlines()[0]}") from None


def _problem(error: MarkedYAMLError) -> str:
    """Go by the characters at which the mistake was found."""
    context, place = (
        one.buffer[one.pointer] if one else "" for one in (error.context_mark, error.problem_mark)
    )
    # The library's own words would quote an alias or a tag, which may be meant as a secret.
    if {context, place} & {"*", "!", "&"}:
        return "put a value that starts with *, ! or & in quotes"
    if place == "{":
        return f'{error.problem}; between brackets or braces, put "${{NAME}}" in quotes'
    return str(error.problem)


def _mapping(found: object, where: str) -> dict[str, object]:
    if found is None:
        return {}
    if not isinstance(found, dict):
        raise ValueError(f"{where} must consist of `name: value` lines, with a space after `:`")
    return {str(key): value for key, value in found.items()}


def _values(
    keys: dict[str, object],
    options: Mapping[str, Option],
    prefix: str,
    also_known: Collection[str] = (),
) -> Values:
    names, values = {key_of(name): name for name in options}, {}
    known = [*names, *also_known]
    for key, found in keys.items():
        # In `{keys: one, two}`, YAML takes the second secret for a key without a value.
        if found is None and ":" not in key and not difflib.get_close_matches(key, known, 1, 0.8):
            raise ValueError(
                f"{prefix[:-1] or 'the file'} has a word that is no key, and has no value; "
                "put several values between brackets"
            )
        try:
            if key not in names:
                raise ValueError(_unknown(key, known))
            values[names[key]] = _value(found, options[names[key]])
        except ValueError as error:
            # Without a space after its colon, a key runs on into its value, which may be a secret.
            name, colon, _ = key.partition(":")
            why = "put a space after the colon" if colon else error
            raise ValueError(f"{prefix}{name[:100]}: {why}") from None
    return values


def _unknown(key: str, known: list[str]) -> str:
    likely = difflib.get_close_matches(key_of(key).lower().lstrip("-"), known, n=1, cutoff=0.5)
    hint = f"did you mean {likely[0]}?" if likely else "`pd-proxy --help` lists them"
    return f"there is no such key; {hint}"


def _value(found: object, option: Option) -> object:
    is_list = option.kind in (Kind.REPEATABLE, Kind.LIST)
    if found in (None, []) and (option.guards_access or not is_list):
        raise ValueError("it has no value")
    if not is_list:
        if not isinstance(found, str):
            raise ValueError("it takes a single value")
        return option.convert(_expanded(found))
    items: list[str] = []
    for item in found if isinstance(found, list) else [] if found is None else [found]:
        if not isinstance(item, str):
            raise ValueError(f"it takes a list, such as [{option.metavar}, {option.metavar}]")
        # Between brackets, YAML takes the comma in `host:80,dp=4` for the end of an item.
        if items and option.metavar == "ADDRESS" and re.match(OPTION, item):
            items[-1] += f",{item}"
        else:
            items.append(item)
    return [option.convert(_expanded(item)) for item in items]


def _expanded(text: str) -> str:
    """Replace each ${NAME}. The YAML has been parsed, so a variable cannot change its structure."""

    def value_of(reference: re.Match[str]) -> str:
        if not (name := reference[1]):
            raise ValueError("after ${ there must be a variable's name, and then }")
        # An empty one is usually a secret that was not found, and would leave `sk-` of `sk-${KEY}`.
        if not (value := os.environ.get(name, "").strip()):
            raise ValueError(
                f"the variable {name} is {'empty' if name in os.environ else 'not set'}"
            )
        return value

    return _VARIABLE.sub(value_of, text)
