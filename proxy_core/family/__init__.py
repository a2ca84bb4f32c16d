"""What the proxies must know about one kind of engine. Each family is a package beside this.

A `Route` says what an API's JSON means for any engine. A family adds what its engines do beyond
that, or differently. No part of a family does I/O.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from proxy_core.api.reader import Reader
from proxy_core.api.route import Route
from proxy_core.family.probes import Probes
from proxy_core.family.refusals import RefusalReader
from proxy_core.family.requests import RequestFields
from proxy_core.family.resumes import ResumeRules
from proxy_core.family.translation import Translator


@dataclass(frozen=True, eq=False)
class EngineFamily:
    """A deployment, or a DP proxy, has engines of one family."""

    name: str
    probes: Probes
    requests: RequestFields
    resumes: ResumeRules
    refusals: RefusalReader
    readers: Mapping[Route, Reader]
    translators: Mapping[Route, Translator]  # for the routes whose streams can run as chats
    foreign_routes: tuple[Route, ...] = ()  # only another family has them
