import pytest

from proxy_core.endpoints.spec import EndpointSpec
from registry.address import Address


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10.0.0.1:8100", Address("10.0.0.1", 8100)),
        (" Node-1.example:80 ", Address("node-1.example", 80)),
        ("[::1]:8100", Address("::1", 8100)),
        ("[0:0::1]:8100", Address("::1", 8100)),
        ("fd00::2:8100", Address("fd00::2", 8100)),  # as an original rank writes it
        ("http://host:8100/", Address("host", 8100)),
        ("http://host:8100/v1", Address("host", 8100)),
        ("host:8100/v1/", Address("host", 8100)),
        ("http://host", Address("host", 80)),
        ("https://host/v1", Address("host", 443, tls=True)),
        ("tcp://host:30002", Address("host", 30002)),
        ("HTTP://Host:8000/Engines/A/", Address("host", 8000, path="/Engines/A")),
        ("https://host/v1/engines/0/v1", Address("host", 443, True, "/v1/engines/0")),
        ("[::1]:8000/a", Address("::1", 8000, path="/a")),
    ],
)
def test_spellings(text, expected):
    assert Address.parse(text) == expected
    assert Address.parse(str(expected)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not host:port"),
        ("host", "no port"),
        ("8100", "no port"),
        ("host:0", "between 1 and 65535"),
        ("host:70000", "between 1 and 65535"),
        ("ftp://host:21", "not host:port"),
        ("http://host:80/a b", "only letters"),
        ("http://host:80/a?b=c", "only letters"),
        ("http://host:80/a%2Fb", "only letters"),
        ("http://host:80/a//b", "single slashes"),
        ("http://host:80/a/../b", r"no \. or \.\. part"),
        ("http://host:80/a\r\nb", "not host:port"),
        ("http://host:80/v1/chat/completions", "leave that out"),
        ("http://host:80/a/v1/v1", "leave that out"),
        ("user@host:80", "not a host name"),
        ("a\r\nb:80", "not a host name"),
        ("[::1%a\r\nb]:80", "not a host name"),
        ("a..b:80", "not a host name"),
        ("a" * 5000 + ":80", "not host:port"),
    ],
)
def test_mistakes_are_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        Address.parse(text)


def test_engine_options():
    assert EndpointSpec.parse("http://a:1/v1,dp=4,kv=b:5710") == EndpointSpec(
        Address("a", 1), 4, Address("b", 5710)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a:1,dp=0", "number of ranks"),
        ("a:1,b:2", "repeat the flag"),
        ("a:1,kv=b:2/c", "cannot have a path"),
    ],
)
def test_bad_engine_options(text, cause):
    with pytest.raises(ValueError, match=cause):
        EndpointSpec.parse(text)
