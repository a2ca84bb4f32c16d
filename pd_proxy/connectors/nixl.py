"""NixlConnector: the prefiller returns KV parameters, and the decoder pulls with them."""

import msgspec

from pd_proxy import prompt
from pd_proxy.connectors.base import UnreadablePrefill
from proxy_core.body import NULL, RequestBody
from proxy_core.members.engine import Member
from proxy_core.relay.http import Parts

_ASK_FOR_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = NULL


_REPLY = msgspec.json.Decoder(_PrefillReply)
_PARAMS = msgspec.json.Decoder(dict[str, msgspec.Raw] | None)


class Nixl:
    def needs_prefiller(self, body: RequestBody) -> bool:
        # One set of parameters comes back however many sequences there are. The decoder would
        # use it for all of them, and answer the first prompt each time.
        return prompt.is_one_sequence(body)

    def request_id(self, unique: str, prefiller: Member, decoder: Member) -> str:
        return unique

    def prefill_body(self, body: RequestBody) -> Parts:
        return prompt.prefill_body(body, {prompt.KV_PARAMS: _ASK_FOR_PARAMS})

    def decode_body(self, body: RequestBody, prefill_reply: bytes) -> Parts | None:
        try:
            params = _REPLY.decode(prefill_reply).kv_transfer_params
            keys = _PARAMS.decode(params)
        except (ValueError, RecursionError) as error:
            raise UnreadablePrefill(str(error)) from None
        return body.edited({prompt.KV_PARAMS: params}) if keys else None
