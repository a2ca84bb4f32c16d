"""AscendSimpleConnector: the decoder finds its KV by the request's id, and cannot prefill."""

from pd_proxy import prompt
from proxy_core.body import RequestBody
from proxy_core.members.engine import Member
from proxy_core.relay.http import Parts


class AscendSimple:
    def needs_prefiller(self, body: RequestBody) -> bool:
        return True

    def request_id(self, unique: str, prefiller: Member, decoder: Member) -> str:
        # The engines only need the same id twice. This shape is the one their operators know.
        prefill, decode = prefiller.engine.address.authority, decoder.engine.address.authority
        return f"___prefill_addr_{prefill}___decode_addr_{decode}_{unique}"

    def prefill_body(self, body: RequestBody) -> Parts:
        # `n` stays as it is: each prompt and each sample has its own id, and so its own KV.
        return prompt.prefill_body(body, {})

    def decode_body(self, body: RequestBody, prefill_reply: bytes) -> Parts:
        return body.whole()
