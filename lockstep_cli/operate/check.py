"""Send a few small requests through every engine, and report what is set up wrongly."""

import argparse
import sys
from urllib.parse import urlencode

import msgspec

from lockstep_cli.operate import remote
from lockstep_cli.operate.remote import Remote, RemoteError
from lockstep_cli.operate.text import counted, printable
from proxy_core.config.help import ADDRESS_HELP, introduce
from proxy_core.errors import StartupError
from proxy_core.status import CheckReport, DeploymentCheck

_TIMEOUT = 600

_INTRODUCTION = f"""\
Have a PD proxy send a small request through every prefiller and decoder. The
report says whether KV really moved, and whether the engines' models, context
lengths, versions and keys agree. The exit status is 1 if there is a fault.

Example:
  lockstep check 10.0.0.1:10001

{ADDRESS_HELP}"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "[ADDRESS]... [--deployment NAME] [--json] [FLAGS]", _INTRODUCTION)
    remote.add_addresses(parser, "a PD proxy, which checks its own way to the engines")
    parser.add_argument("--deployment", metavar="NAME", help="check only this deployment")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    remote.add_key_flag(parser)


async def run(arguments: argparse.Namespace) -> None:
    addresses, failures = remote.addresses(arguments), []
    async with remote.open_session(arguments.admin_key, _TIMEOUT) as http:
        for address in addresses:
            if len(addresses) > 1 and not arguments.json:
                print(f"At {address}:", flush=True)
            try:
                await _check(Remote(http, address), arguments.deployment, arguments.json)
            except StartupError as error:
                failures.append(str(error))
    if failures:
        raise StartupError("; ".join(failures))


async def _check(door: Remote, deployment: str | None, as_json: bool) -> None:
    query = f"?{urlencode({'deployment': deployment})}" if deployment else ""
    try:
        report = await door.ask(f"/check{query}", CheckReport, {})
    except RemoteError as error:
        if error.status == 404 and not deployment:
            raise StartupError(f"{door.address} has no /check; name a PD proxy") from None
        raise
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        print("\n".join(printable(line) for one in report.deployments for line in _lines(one)))
    sys.stdout.flush()
    faults = [it for one in report.deployments for it in one.findings if it.level == "fault"]
    if not report.ok:
        raise StartupError(f"the check found {counted(len(faults), 'fault')}")


def _lines(check: DeploymentCheck) -> list[str]:
    is_sound = all(finding.level != "fault" for finding in check.findings)
    moved = f", and KV was seen to move for {check.kv_moved}" if check.kv_moved else ""
    verdict = "is at fault" if not is_sound else "is sound" if check.requests else "was not checked"
    lines = [f"{check.name} {verdict}. It got {counted(check.requests, 'request')}{moved}."]
    for finding in sorted(check.findings, key=lambda finding: finding.level):
        member = f"{finding.member}: " if finding.member else ""
        lines += [f"  {finding.level}: {member}{finding.problem}", f"    cure: {finding.cure}"]
    if routes := [one.route for one in check.resume if one.can_resume]:
        lines.append(f"  Streams can be resumed on {', '.join(routes)}.")
    for one in check.resume:
        if one.can_resume is False:
            problem = f"  Streams cannot be resumed on {one.route}, since {one.problem}."
            lines += [problem, f"    cure: {one.cure}"]
    return lines
