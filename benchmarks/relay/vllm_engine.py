"""The engine as vLLM, which writes a stream's head at once."""

from dataclasses import replace

import msgspec

from benchmarks.relay import events, replies, shapes
from benchmarks.relay.bodies import BODY, BYTES_PER_TOKEN
from benchmarks.relay.connection import NOT_FOUND, STREAM_HEAD, Connection, chunked, running, whole
from benchmarks.relay.events import text_of

_INPUTS = msgspec.json.Decoder(list[msgspec.Raw])


class VllmConnection(Connection):
    """A connection to a prefiller or a rank. The request says which."""

    def _generate(self, path: str, body: bytes) -> None:
        request, tag = BODY.decode(body), shapes.Tag.last_in(body)
        if request.stream and not tag:
            tag = shapes.Tag.of_ids(request.given_ids())
        asked = request.asked(self._request_id, tag)
        if request.stream and tag:
            self._transport.write(STREAM_HEAD)
            # A front door has turned the request into a chat, if it is on another route now.
            is_own = path == tag.shape.path
            steps = tag.shape.write(asked) if is_own else events.chat(asked, tag.shape.plan)
            running[self] = chunked(steps)
            # The wait for a step would hide the time that a proxy adds to the first token.
            if tag.shape is shapes.TIMED or asked.tokens == 1:
                self.step()
            return
        keeps_kv = bool(request.kv_transfer_params and request.kv_transfer_params.do_remote_decode)
        if keeps_kv and asked.ids and path == shapes.COMPLETIONS:
            asked = replace(asked, given_ids=replies.ids_with(tag, asked))
        prompt = replies.prompt_of(asked, tag, request.input) if path == shapes.RESPONSES else b""
        reply = whole(replies.generated(path, asked, keeps_kv, prompt))
        if keeps_kv:
            self._transport.write(reply)
        else:
            running[self] = iter([reply])

    def _other_route(self, path: str, body: bytes) -> bytes:
        match path:
            case "/health":
                return whole(b"")
            case "/version":
                return whole(replies.VERSION)
            case "/v1/models":
                return whole(replies.MODELS)
            case "/metrics":
                return whole(replies.metrics(*self._load()), b"text/plain")
            case "/detokenize":
                text = "".join(map(text_of, BODY.decode(body).tokens))
                return whole(msgspec.json.encode({"prompt": text}))
            case shapes.RENDER:
                tag = shapes.Tag.last_in(body)
                asked = BODY.decode(body).asked(self._request_id, tag)
                return whole(replies.rendering(asked, tag))
            case shapes.EMBEDDINGS:
                inputs, tokens = BODY.decode(body).input, len(body) // BYTES_PER_TOKEN
                count = len(_INPUTS.decode(inputs))
                return whole(replies.embeddings(self._request_id, count, tokens))
        return NOT_FOUND
