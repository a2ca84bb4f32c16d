"""The cluster of a chaos run, with its processes and the network paths between them."""

import asyncio
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

from lockstep_cli.local_cluster import LOOPBACK, Service, free_port
from tests.chaos.config_file import ConfigFile
from tests.chaos.load import PARSER, SECOND_MODEL
from tests.chaos.network import RELAY_HOST, Relay
from tests.support.rig import Client
from tests.support.waiting import until

PREFILL, DECODE, FRONT_DOOR = "prefill", "decode", "front door"
SECOND = "second"  # the name of the second deployment, and the role of all its processes
KV_LEASE = 3
PROBES = {"probe-interval": 0.2, "probe-timeout": 0.8}
STEP_TIME = 0.004
PROXIES = (FRONT_DOOR, "node A", "node B", "HTTP node", "independent node")
# A request stays with one version if it can, so each version needs engines of both roles.
_OLDER_ENGINES = ("registered prefiller", "lockstep group")
_STEADY_SECONDS = 0.5
_KV_COUNTS = ("kv_expired", "kv_invalid_reads", "kv_held")


@dataclass
class Part:
    """One process of the fleet, and the command that starts it."""

    name: str
    role: str
    command: tuple
    port: int
    relays: list = field(default_factory=list)  # the relays that lead to this process
    service: Service = None
    address: str = ""  # by which the front door knows it, if it is a member


@dataclass
class Path:
    """The connections that one process opens to another. The reverse direction is another path."""

    role: str
    relays: list


class Fleet:
    """Runs a front door and its members as real processes, with relays between them.

    The members are two prefillers, a lockstep group of two nodes that is reached over the link, and
    a node of stock ranks that is reached by HTTP. A second deployment can have a node of
    independent ranks, which are not disaggregated.
    """

    def __init__(self, cluster, has_second):
        self._cluster = cluster
        self.parts = {}
        self.paths = {}
        self.release = 1  # an engine gets the weights that are current when it starts
        self._kv_of_the_dead = Counter()
        port, self._register_port = free_port(), free_port()
        self.client = Client(cluster.http, port)
        path = cluster.directory / "lockstep.yaml"
        self.front_door = self._add(FRONT_DOOR, FRONT_DOOR, port, "pd_proxy", "--config", path)
        keys = {"port": port, "register-port": self._register_port, "kv-lease": KV_LEASE, **PROBES}
        keys |= {PREFILL: [self._add_prefillers()], DECODE: [self._add_http_node()]}
        self._add_group()
        if has_second:
            # The limit makes requests queue, also when the deployment is removed.
            second = {
                "connector": "none",
                DECODE: [self._add_independent_node()],
                "max-per-rank": 1,
            }
            keys["deployments"] = {SECOND: second}
        self.config = ConfigFile(path, keys)
        self.config.write()

    async def __aenter__(self):
        await asyncio.gather(*map(self.start, self.parts.values()))
        await asyncio.gather(*map(self.until_whole, (PREFILL, DECODE, SECOND)))
        return self

    async def __aexit__(self, *_):
        for part in self.parts.values():
            for relay in part.relays:
                relay.close()

    @property
    def proxies(self):
        return [self.parts[name] for name in PROXIES if name in self.parts]

    def add_spare(self, role):
        """Describe a further stock engine, which the caller starts and names in the file."""
        part = self._sim(f"spare for {role} {self.release}", role, "--stock")
        part.address = f"{LOOPBACK}:{part.port}"
        return part

    def client_of(self, part):
        """Return a client that reaches the process directly, and not through a relay."""
        return Client(self._cluster.http, part.port)

    async def start(self, part):
        kind = "proxy" if part.name in PROXIES else "sim"
        name = f"{part.name} {kind} {part.service.process.pid if part.service else ''}"
        weights = ("--root", f"/models/v{self.release}") if kind == "sim" else ()
        weights = () if part.role == SECOND else weights
        part.service = self._cluster.start(name.strip(), part.command + weights, part.port)
        await self._cluster.wait_until(part.service, "/live" if kind == "proxy" else "/health")
        for relay in part.relays:
            await relay.listen()

    async def stop(self, part, signal):
        """Send the signal to the process, wait for it to end, and return its exit status."""
        if part.role == PREFILL:
            self._kv_of_the_dead += await self._kv_of(part)
            del self._kv_of_the_dead["kv_held"]
        self._cluster.services.remove(part.service)
        part.service.process.send_signal(signal)
        status = await asyncio.to_thread(part.service.process.wait, 90)
        for relay in part.relays:
            relay.refuse()
        return status

    async def members(self):
        return (await self.client.status())["members"]

    async def until_all_are_used(self):
        """Wait until every member has had a new request. A fault in an idle one proves nothing."""

        async def counts():
            return {member["address"]: member["requests"] for member in await self.members()}

        async def none_is_idle():
            nonlocal idle
            now = await counts()
            idle = [address for address in idle if now.get(address, 0) == before.get(address, 0)]
            return not idle

        before = await counts()
        idle = [p.address for p in self.parts.values() if p.address and p.role != SECOND]
        try:
            await until(none_is_idle, seconds=60, longest_pause=0.1)
        except AssertionError:
            raise AssertionError(f"these members get no requests: {idle}") from None

    async def until_whole(self, role):
        """Wait until the front door has had every member of the role in service for a while."""
        since = time.monotonic()
        wanted = {part.address for part in self.parts.values() if part.role == role} - {""}

        async def is_steady():
            nonlocal since, members
            self._cluster.check_running()
            await asyncio.sleep(0.1)
            members = [member for member in await self.members() if _role_of(member) == role]
            if sorted(m["address"] for m in members if _is_in_service(m)) != sorted(wanted):
                since = time.monotonic()
            return time.monotonic() - since > _STEADY_SECONDS

        members = []
        try:
            await until(is_steady, seconds=60)
        except AssertionError:
            states = [(m["address"], m["state"], m.get("reason")) for m in members]
            raise AssertionError(f"the {role} members have not come back: {states}") from None

    async def kv(self):
        """Return the prefillers' own counts of KV, summed over their restarts."""
        living = [await self._kv_of(part) for part in self.parts.values() if part.role == PREFILL]
        return sum(living, self._kv_of_the_dead)

    def logs(self):
        return "".join(path.read_text() for path in self._cluster.directory.glob("*proxy*.log"))

    async def _kv_of(self, part):
        stats = (await self.client_of(part).get("/sim/stats")).json
        return Counter({name: stats[name] for name in _KV_COUNTS})

    def _add_prefillers(self):
        named = self._sim("named prefiller", PREFILL, "--stock")
        heartbeats = self._path_to_front_door("registered prefiller", PREFILL)
        registered = self._sim("registered prefiller", PREFILL, "--pd-proxy", heartbeats)
        registered.address = f"{LOOPBACK}:{registered.port}"
        return self._path(FRONT_DOOR, named, named.port)

    def _add_http_node(self):
        first, second = (self._sim(f"stock rank {n}", DECODE, "--stock") for n in range(2))
        ranks = (self._path("HTTP node", first, first.port), f"{LOOPBACK}:{second.port}")
        node = self._dp_proxy("HTTP node", f"{LOOPBACK}:{free_port()}", 0, 0)
        node.command += tuple(f"--rank={rank}" for rank in ranks)
        return self._path(FRONT_DOOR, node, node.port)

    def _add_group(self):
        registers, notifies = [], []
        for name, peer in (("node A", "node B"), ("node B", "node A")):
            register, notify, link, group = (free_port() for _ in range(4))
            node = self._dp_proxy(name, self._path_to_front_door(name, DECODE), register, notify)
            node.command += ("--advertise", self._path(FRONT_DOOR, node, node.port, link))
            node.command += ("--link-port", link, "--group-port", group)
            node.command += ("--group", "group", "--group-nodes", 2)
            self._path(peer, node, group)
            registers.append(f"{LOOPBACK}:{register}")
            notifies.append(f"{LOOPBACK}:{notify}")
        nodes = ("--dp-proxy", ",".join(registers), "--notify", ",".join(notifies))
        self._sim("lockstep group", DECODE, *nodes, engines=4)

    def _add_independent_node(self):
        flags = ("--stock", "--connector", "none", "--model", SECOND_MODEL, "--enable-scale-out")
        ranks = [self._sim(f"independent rank {n}", SECOND, *flags) for n in range(2)]
        node = self._dp_proxy("independent node", f"{LOOPBACK}:{self._register_port}", 0, 0)
        node.role, node.address = SECOND, f"{LOOPBACK}:{node.port}"
        node.command += ("--independent", "--deployment", SECOND, "--advertise", node.address)
        node.command += tuple(f"--rank={LOOPBACK}:{rank.port}" for rank in ranks)
        return node.address

    def _path(self, source, target, *ports):
        relays = [Relay(port) for port in ports]
        target.relays += relays
        self.paths[f"{source} to {target.name}"] = Path(target.role, relays)
        address = f"{RELAY_HOST}:{ports[0]}"
        if source == FRONT_DOOR:
            target.address = address
        return address

    def _path_to_front_door(self, source, role):
        relay = Relay(self._register_port, free_port())
        self.parts[FRONT_DOOR].relays.append(relay)
        self.paths[f"{source} to {FRONT_DOOR}"] = Path(role, [relay])
        return relay.address

    def _sim(self, name, role, *flags, engines=1):
        port = _free_ports_in_a_row(engines)
        count = ("--prefillers", engines, "--ranks", 0, "--prefill-port", port)
        if role != PREFILL:
            count = ("--prefillers", 0, "--ranks", engines, "--rank-port", port)
        times = ("--step-time", STEP_TIME, "--kv-lease", KV_LEASE)
        flags += (
            "--parser",
            PARSER,
            "--vllm-version",
            "0.32" if name in _OLDER_ENGINES else "0.35",
        )
        # In the first deployment, only prefillers can derender.
        flags += ("--enable-scale-out",) if role == PREFILL else ()
        return self._add(name, role, port, "lockstep_cli", "sim", *count, *times, *flags)

    def _dp_proxy(self, name, pd_proxy, register_port, notify_port):
        port = free_port()
        ports = ("--port", port, "--register-port", register_port, "--notify-port", notify_port)
        usual = ("--pd-proxy", pd_proxy, "--state-dir", self._cluster.directory)
        usual += tuple(f"--{key}={value}" for key, value in PROBES.items())
        return self._add(name, DECODE, port, "dp_proxy", *ports, *usual)

    def _add(self, name, role, port, *arguments):
        self.parts[name] = Part(name, role, (sys.executable, "-m", *arguments), port)
        return self.parts[name]


def _role_of(member):
    return SECOND if member["deployment"] == SECOND else member["role"]


def _is_in_service(member):
    ranks = member.get("ranks", ()) if member.get("independent") else ()
    return all(one["state"] in ("up", "ejected") for one in (member, *ranks))


def _free_ports_in_a_row(count):
    while True:
        first = free_port()
        if all(free_port(port) == port for port in range(first + 1, first + count)):
            return first
