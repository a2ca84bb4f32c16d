import pytest

from proxy_core.exchange.public_errors import without_addresses


@pytest.mark.parametrize(
    ("message", "public"),
    [
        ("decode 10.0.0.3:8200 closed the connection", "a decoder closed the connection"),
        ("connect to prefill https://p-0.svc:443: refused", "connect to a prefiller: refused"),
        ("the link to decode [fd00::1%eth0]:10004 broke", "the link to a decoder broke"),
        ("it is not valid for 'd-0.svc'.", "it is not valid for '[address]'."),
        ("failed ('fd00::1', 80, 0, 0)", "failed ('[address]', 80, 0, 0)"),
        ("no decoder is up (d-0:80 is down: refused)", "no decoder is up (one is down: refused)"),
        ("rank 10-0-0-3.pod:8200/3 is down", "a rank is down"),
        (
            "waiting for localhost:8200, ('10.0.0.4', 80)",
            "waiting for [address], ('[address]', 80)",
        ),
    ],
)
def test_addresses_are_taken_out(message, public):
    assert without_addresses(message) == public


def test_other_words_stay():
    message = 'the decode group broke at 12:30 on cuda:0 in vLLM 0.32.0: {"code":500}'
    assert without_addresses(message) == message
