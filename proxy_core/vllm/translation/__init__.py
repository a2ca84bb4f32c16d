"""Serving /v1/messages and /v1/responses on vLLM's chat route, with the events of their own."""

from collections.abc import Mapping

from proxy_core.api import MESSAGES, RESPONSES
from proxy_core.api.route import Route
from proxy_core.family.translation import Translator
from proxy_core.vllm.translation import messages, responses

TRANSLATORS: Mapping[Route, Translator] = {MESSAGES: messages, RESPONSES: responses}
