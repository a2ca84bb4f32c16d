import pytest

from pd_proxy.config.configuration import parse
from proxy_core.endpoints.spec import EndpointSpec

FILE = """\
# Café
port: 7
max-per-rank: 4
api-key: 0123
prefill: p:1
deployments:
  groß: &big
    decode: [a:1,dp=2,revision=v1, "b:2"]
    max-per-rank: 9
    hold-tool-calls: yes
    alias:
      - sonnet=modèle
  twin:
    <<: *big
    connector: none
  joiners:
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *flags):
        path = tmp_path / "lockstep.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse(["--config", str(path), *flags])

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_is_read_however_it_was_saved(read, encoding, line_end):
    configuration = read(FILE.replace("\n", line_end).encode(encoding))
    assert (configuration.process.port, configuration.process.api_key) == (7, ["0123"])
    assert list(configuration.deployments) == ["default", "groß", "twin", "joiners"]
    default, big, twin, joiners = configuration.deployments.values()
    assert big.decode == twin.decode == [*map(EndpointSpec.parse, ["a:1,dp=2,revision=v1", "b:2"])]
    assert (big.alias, big.hold_tool_calls) == ([("sonnet", "modèle")], True)
    assert (big.connector, twin.connector) == ("nixl", "none")
    assert (len(default.prefill), big.prefill, joiners.prefill) == (1, [], [])


def test_a_flag_beats_a_variable_which_beats_the_file_but_not_a_deployment(read, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PD_PORT", "8")
    monkeypatch.setenv("LOCKSTEP_PD_MAX_PER_RANK", "5")
    configuration = read(FILE, "--max-per-rank", "6", "--decoder-port", "3")
    assert configuration.process.port == 8
    limits = {name: one.max_per_rank for name, one in configuration.deployments.items()}
    assert limits == {"default": 6, "groß": 9, "twin": 9, "joiners": 6}
    assert [len(one.decode) for one in configuration.deployments.values()] == [1, 2, 2, 0]


def test_the_telemetry_port_implies_no_connector_among_several(read):
    text = "telemetry-port: 9\ndeployments: {a: {connector: lmcache}, b: {}}"
    configuration = read(text)
    assert [one.connector for one in configuration.deployments.values()] == [
        "nixl",
        "lmcache",
        "nixl",
    ]
    assert (configuration.process.telemetry_port, configuration.takes_reports) == (9, True)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "decode_policy: barrier",
            "decode_policy: there is no such key; did you mean decode-policy?",
        ),
        ("--port: 1", "did you mean port?"),
        ("deployment: {a: {}}", "did you mean deployments?"),
        (
            "deployments: {a: {conector: nixl}}",
            "deployments.a.conector: there is no such key; did you mean connector?",
        ),
        ("deployments: {a: {port: 1}}", "deployments.a.port: this is for the whole proxy"),
        ("deployments: {connector: nixl}", "indent it under a deployment's name"),
        ("deployments: [a, b]", "deployments must consist of"),
        ("deployments: {a b: {}}", "'a b' is not a name"),
        (
            "deployments: {a: {connector: none, prefill: [p:1]}}",
            "deployments.a: --prefill has no use",
        ),
        ("deployments: {a: {decode-policy: prefix}}", "only for --connector none"),
        ("decode: [d:1]\ndeployments: {default: {}}", "already make a deployment"),
        ("connector: nixel", "connector: 'nixel'"),
        ("max-per-rank: -1", "max-per-rank: "),
        ("port: [1, 2]", "port: it takes a single value"),
        ("alias: {a: b}", "alias: it takes a list"),
        ("alias: [a=b-*]", "only NAME may be a glob"),
        ("alias: ['a-*=b?']", "only NAME may be a glob"),
        ("api-key:", "api-key: it has no value"),
        ("allow-network: []", "allow-network: it has no value"),
        ("config: other.yaml", "config: there is no such key"),
        ("tenants:", "tenants: it has no value"),
        ("tenants: {a: {key: s3cret}}", "tenants.a.key: there is no such key; did you mean keys?"),
        ("tenants: {a: {keys: k, s3cret}}", "tenants.a has a word that is no key"),
        ("tenants: {a: {priority: low}}", "tenants.a: it has no key"),
        ("tenants: {a: {keys: s3cret}, b: {keys: s3cret}}", "also that of tenants.a"),
        ("admin-key: s3cret\ntenants: {a: {keys: s3cret}}", "also that of --admin-key"),
        ("tenants: {a: {key-files: none}}", "tenants.a.key-files: cannot read"),
        ("tenants: {a: {keys: k, models: []}}", "tenants.a.models: it has no value"),
        ("tenants: {a: {keys: k, weight: 0}}", "tenants.a.weight: "),
        ("tenants: {a: {keys: k, priority: top}}", "tenants.a.priority: "),
        ("", "the file is empty"),
        ("# api-key: s3cret\n---\n", "the file is empty"),
        ("version: 2", "version: this release reads 1, not '2'"),
        ("admin-key: ${UNSET}", "admin-key: the variable UNSET is not set"),
        ("tenants: {a: {keys: ['sk-${EMPTY}']}}", "tenants.a.keys: the variable EMPTY is empty"),
        ("api-key: ${UNSET:-s3cret}", "there must be a variable's name"),
        ("api-key: [${EMPTY}]", 'put "${NAME}" in quotes'),
        ("cluster-key: $CLUSTER_KEY", "cluster-key: it is a placeholder"),
        ("api-key: s3cret\nmetrics-key: s3cret", "--metrics-key is the same as --api-key"),
        ("admin-key: s3cret\nmetrics-key: s3cret", "--metrics-key is the same as --admin-key"),
        ("metrics-key: s3cret\ntenants: {a: {keys: s3cret}}", "also that of --metrics-key"),
        ("port:1", "with a space after"),
        ("api-key: s3cret\napi-key: s3cret", "line 2: api-key is there twice"),
        ("api-key: s3cret: x", "line 1: "),
        ("api-key: *s3cret", "in quotes"),
        ("api-key: !s3cret", "in quotes"),
        ("deployments: {a: {engine-api-key:s3cret}}", "engine-api-key: put a space after"),
        ("a:\n\tb: 1", "line 2: "),
        ("port: 1\n---\nport: 2", "another document"),
        ("port: !!python/object:os.system x", "line 1: "),
        ("? [a, b]\n: c", "there is no such key"),
        ("# caf\xe9".encode("latin-1"), "not YAML in UTF-8"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(read, capsys, monkeypatch, text, said):
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(SystemExit, match="2"):
        read(text)
    [line] = capsys.readouterr().err.splitlines()
    assert "lockstep.yaml: " in line
    assert said in line
    assert "s3cret" not in line


def test_a_missing_file_is_named(capsys):
    with pytest.raises(SystemExit):
        parse(["--config", "/no/such.yaml"])
    assert "/no/such.yaml: cannot read it: no such file" in capsys.readouterr().err


def test_a_variable_fills_in_any_value_and_is_never_read_as_yaml(read, monkeypatch):
    for name, value in {"KEY": "*a:[b],c\n", "HOST": "d", "N": "4"}.items():
        monkeypatch.setenv(name, value)
    text = """
    version: 1
    admin-key: ${KEY}  # not ${UNSET}
    deployments:
      a: {decode: ["${HOST}:80,dp=${N}"], max-per-rank: "${N}"}
    tenants:
      t:
        keys:
          - sk-${N}$
    """
    configuration = read(text)
    process, a = configuration.process, configuration.deployments["a"]
    assert (process.admin_key, process.tenants["t"].keys) == ("*a:[b],c", ["sk-4$"])
    assert (a.decode, a.max_per_rank) == ([EndpointSpec.parse("d:80,dp=4")], 4)


@pytest.mark.parametrize(("text", "flags"), [("version: 1", ()), ("# soon", ("--api-key", "k"))])
def test_a_file_without_settings_opens_if_it_cannot_have_lost_the_keys(read, text, flags):
    assert list(read(text, *flags).deployments) == ["default"]


@pytest.mark.parametrize(
    "text",
    [
        *("${KEY}", "sk-${KEY}", "$KEY", "$api_key", "$(KEY)", "%KEY%", "{{ vault.key }}", '""'),
        *("<your key>", "CHANGE_ME", "your-api-key-here", "null", "# fill in", "s3cret # old"),
    ],
)
@pytest.mark.parametrize("name", ["API_KEY", "ADMIN_KEY", "METRICS_KEY", "CLUSTER_KEY"])
def test_a_placeholder_is_no_key_in_a_flag_or_a_variable(monkeypatch, capsys, name, text):
    with pytest.raises(SystemExit, match="2"):
        parse([f"--{name.lower().replace('_', '-')}", text])
    monkeypatch.setenv(f"LOCKSTEP_PD_{name}", text)
    with pytest.raises(SystemExit, match="2"):
        parse([])
    lines = capsys.readouterr().err.splitlines()
    assert ["placeholder" in line or "comment" in line for line in lines] == [True, True]


@pytest.mark.parametrize("key", ["p$ss#w{o}rd", "#s3cret", "$2b$12$abc", "//8=", "two words"])
def test_an_odd_key_is_still_a_key(key):
    assert parse(["--api-key", key]).process.api_key == [key]


@pytest.mark.parametrize(
    "line", ["${KEY}", "Keys of s3cret", "//s3cret", "/*s3cret*/", ";s3cret", "-----"]
)
def test_a_line_that_may_be_no_key_is_named(read, tmp_path, capsys, line):
    (tmp_path / "keys").write_text(f"good\n{line}\n")
    with pytest.raises(SystemExit, match="2"):
        read("tenants: {a: {key-files: keys}}")
    said = capsys.readouterr().err
    assert ("keys, line 2: " in said, "s3cret" in said) == (True, False)


def test_an_empty_variable_does_not_drop_the_config_file(monkeypatch, capsys):
    monkeypatch.setenv("LOCKSTEP_PD_CONFIG", "")
    with pytest.raises(SystemExit, match="2"):
        parse([])
    assert "$LOCKSTEP_PD_CONFIG: it is empty" in capsys.readouterr().err
