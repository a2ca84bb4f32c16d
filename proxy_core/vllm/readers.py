"""The reader of each route's replies."""

from proxy_core.api import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, ROUTES
from proxy_core.api.reader import Reader
from proxy_core.family.choices_reader import ChoicesReader
from proxy_core.vllm.id_reader import IdReader
from proxy_core.vllm.payloads import Chunk, ChunkWithIdentity, Completion, Message, Response


class ResponsesReader(Reader):
    """vLLM calls a response "completed" even if a shutdown or a pause has cut it."""

    hides_aborts = True


READERS = {route: Reader(route) for route in ROUTES.values()} | {
    COMPLETIONS: ChoicesReader(COMPLETIONS, Completion, Chunk, ChunkWithIdentity),
    CHAT: ChoicesReader(CHAT, Completion, Chunk, ChunkWithIdentity),
    GENERATE: IdReader(),
    MESSAGES: Reader(MESSAGES, Message),
    RESPONSES: ResponsesReader(RESPONSES, Response),
}
