"""The cluster of a chaos run, with its processes and the network paths between them."""

import asyncio
import contextlib
import pathlib
import random
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil

from lockstep_cli.local_cluster import LOOPBACK, Service, free_port
from tests.chaos import limits, sglang
from tests.chaos.config_file import ConfigFile
from tests.chaos.doors import Door, Operator
from tests.chaos.limits import LIMITED
from tests.chaos.load import PARSER, SECOND_MODEL, TENANTS, Weights, key_of
from tests.chaos.network import RELAY_HOST, Relay
from tests.chaos.sglang import PLAIN, ROOM_DECODE, ROOM_PREFILL, ROOMS
from tests.support.doors import CLUSTER_KEY
from tests.support.rig import Client
from tests.support.waiting import until

PREFILL, DECODE, FRONT_DOOR = "prefill", "decode", "front door"
SECOND = "second"  # the name of the second deployment, and the role of all its processes
CANARY = "canary"  # a deployment that shares the second one's model, and its role
ROLES_OF_MEMBERS = (PREFILL, DECODE, SECOND, *sglang.EVERY_ROLE)  # those that have faults
KV_LEASE = 3
PROBES = {"probe-interval": 0.2, "probe-timeout": 0.8}
STEP_TIME = 0.004
DOORS = ("front door 1", "front door 2", "front door 3")
WORKERS = 2  # of the last door, which runs only with a store
PROXIES = (*DOORS, "node A", "node B", "HTTP node", "independent node", "sglang node")
# A request stays with one version if it can, so each version needs engines of both roles.
# Only the older one reads expired KV, so the two sets change places at every upgrade.
_OLDER_AT_FIRST = ("named prefiller", "stock rank 0", "stock rank 1")
_STEADY_SECONDS = 0.5
_ADMIN_KEY = "key-of-the-operator"
_FEW_SEATS = ("--max-num-seqs", 4, "--scheduling-policy", "priority")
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
    engines: int = 1  # on ports in a row
    ranks: int = 1  # behind its address, each of which is a member

    @property
    def members(self):
        """Their names in a door's metrics."""
        if self.ranks > 1:
            return [f"{self.address}/{rank}" for rank in range(self.ranks)]
        return [self.address] if self.address else []

    @property
    def processes(self):
        """The process, and then its workers."""
        process = psutil.Process(self.service.process.pid)
        return [process, *process.children()]


@dataclass
class Path:
    """The connections that one process opens to another. The reverse direction is another path."""

    role: str
    relays: list


class Fleet:
    """Runs front doors and their members as real processes, with relays between them.

    The members are two prefillers, a lockstep group of two nodes that is reached over the link, and
    a node of stock ranks that is reached by HTTP. A second deployment can have a node of
    independent ranks, which are not disaggregated, and a canary beside it.

    Two more can run SGLang. One has two prefillers, a decoder and a node that is reached over the
    link, and the other has two plain engines.

    With a store there are three doors, and the deployment of limits.py. Without one there are two.
    """

    def __init__(self, cluster, has_second, has_sglang, has_tenants, store):
        self._cluster = cluster
        self.store = store
        self.parts = {}
        self.paths = {}
        self.weights = Weights()
        self.weights_of_sglang = {name: Weights() for name in sglang.ROLES if has_sglang}
        self._legs_of_the_dead = Counter()
        self._expired_on_the_dead = Counter()
        self._kv_of_the_dead = Counter()
        self._register_ports = {name: free_port() for name in (DOORS if store else DOORS[:2])}
        self._keyless_ports = (
            {name: free_port() for name in DOORS} if store else self._register_ports
        )
        path = cluster.directory / "lockstep.yaml"
        self.doors = [self._add_door(name, path) for name in self._register_ports]
        self.operator = Operator(self.doors, are_joined=bool(store))
        keys = {"kv-lease": KV_LEASE, **PROBES, "deployments": {}}
        keys |= {PREFILL: [self._add_prefillers()], DECODE: [self._add_http_node()]}
        self._add_group()
        if has_tenants:
            tenants = TENANTS | (limits.TENANTS if store else {})
            tenants = {name: {"keys": key_of(name), **it} for name, it in tenants.items()}
            keys |= {"tenants": tenants, "preempt": True, "admin-key": _ADMIN_KEY}
            # Batch work must yield from the start. Without a store, this is for each door.
            keys["max-per-rank"] = 4 if store else 3
            cluster.http.headers["Authorization"] = f"Bearer {_ADMIN_KEY}"
        if has_second:
            # The limit makes requests queue, also when the deployment is removed.
            both = {"connector": "none", "max-per-rank": 1}
            keys["deployments"] = {
                SECOND: both | {DECODE: [self._add_independent_node()], "weight": 3},
                CANARY: both | {DECODE: [self._add_canary()], "weight": 1},
            }
        if has_sglang:
            keys["deployments"] |= self._add_sglang()
        self.has_limits = bool(store and has_tenants)
        if store:
            keys["deployments"][LIMITED] = self._add_limited()
        self.config = ConfigFile(path, keys)
        self.config.write()

    async def __aenter__(self):
        await asyncio.gather(*map(self.start, self.parts.values()))
        await asyncio.gather(*map(self.until_whole, (*ROLES_OF_MEMBERS, LIMITED)))
        for door in self.doors:
            door.life.is_listed = True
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
        part = self._sim(f"spare for {role} {self.weights.newest}", role, "--stock")
        part.address = f"{LOOPBACK}:{part.port}"
        return part

    def client_of(self, part):
        """Return a client that reaches the process directly, and not through a relay."""
        return Client(self._cluster.http, part.port)

    def engines_of(self, part):
        return [Client(self._cluster.http, part.port + n) for n in range(part.engines)]

    def engines_with(self, *roles):
        parts = [one for one in self.parts.values() if one.role in roles]
        return [part for part in parts if part.name not in PROXIES]

    def request_log(self, name):
        return self._cluster.directory / f"{name}.jsonl"

    async def start(self, part):
        kind = "proxy" if part.name in PROXIES else "sim"
        name = f"{part.name} {kind} {part.service.process.pid if part.service else ''}"
        release = self._release_flags(part) if kind == "sim" else ()
        part.service = self._cluster.start(name.strip(), part.command + release, part.port)
        if part.name in DOORS:
            _give_more_cpu(part.service.process.pid, has_workers=part.name == DOORS[-1])
        await self._cluster.wait_until(
            part.service, "/live" if kind == "proxy" else _ready_path(part)
        )
        for relay in part.relays:
            await relay.listen()

    async def stop(self, part, how):
        """Send the signal to the process, wait for it to end, and return its exit status."""
        if part.role == PREFILL:
            counts, expired = await self._kv_of(part)
            self._kv_of_the_dead += counts
            self._expired_on_the_dead += expired
            del self._kv_of_the_dead["kv_held"]
        if part in self.engines_with(*sglang.ROLES[ROOMS]):
            self._legs_of_the_dead += await self._legs_of(part)
        self._cluster.services.remove(part.service)
        part.service.process.send_signal(how)
        status = await asyncio.to_thread(part.service.process.wait, 90)
        for relay in part.relays:
            relay.refuse()
        return status

    def door_named(self, name):
        return self.doors[DOORS.index(name)]

    async def restart(self, door, last_counts):
        """The caller holds the config file's lock, and has doomed the door."""
        life, workers = door.life, door.workers
        life.is_listed, life.last_counts = False, last_counts
        status = await self.stop(door.part, signal.SIGTERM if life.is_draining else signal.SIGKILL)
        assert status == 0 or not life.is_draining, f"{life.name} drained, and exited with {status}"
        await until(lambda: not any(map(_is_alive, workers)))
        door.begin_life()
        await self.start(door.part)

    async def list_again(self, door):
        """Send clients to a restarted door, once it has every member that another door has.

        Until then it may know only a member that has a fault, and would be right to refuse.
        """
        other = next(one for one in self.doors if one is not door)

        async def has_caught_up():
            self._cluster.check_running()
            ours, theirs = [set(_in_service(await one.members())) for one in (door, other)]
            return ours >= theirs and (await door.client.get("/health")).status == 200

        await until(has_caught_up, seconds=60, longest_delay=0.1)
        door.life.is_listed = True

    async def until_all_are_used(self, roles=(PREFILL, DECODE)):
        """Wait until each door has used every member. A fault in an idle one proves nothing."""
        await asyncio.gather(*(self._until_all_are_used_by(door, roles) for door in self.doors))

    async def _until_all_are_used_by(self, door, roles):
        async def counts():
            samples = await door.samples("member_requests")
            return Counter({(door.life, labels["member"]): count for _, labels, count in samples})

        async def none_is_idle():
            # A simulated prefill takes no time, so `auto` may rightly leave the prefillers idle.
            if self.config.keys.get("decode-policy") == "auto":
                self.config.keys["decode-policy"] = "barrier"
                await self.config.reload(self, random.Random(0))
            idle.difference_update(address for _, address in await counts() - before)
            return not idle

        before = await counts()
        idle = {name for one in self.parts.values() if one.role in roles for name in one.members}
        try:
            await until(none_is_idle, seconds=60, longest_delay=0.1)
        except AssertionError:
            rows = [one for one in await door.members() if one["address"] in str(idle)]
            raise AssertionError(f"{door.life.name} sends no requests to {idle}: {rows}") from None

    async def until_whole(self, role):
        """Wait until all doors have had every member of the role in service for a while."""
        since = time.monotonic()
        wanted = [
            one.address for one in self.parts.values() if one.role == role for _ in one.members
        ]

        async def is_steady():
            nonlocal since, members
            self._cluster.check_running()
            await asyncio.sleep(0.1)
            every = [member for door in self.doors for member in await door.members()]
            members = [member for member in every if _role_of(member) == role]
            if _in_service(members) != sorted(wanted * len(self.doors)):
                since = time.monotonic()
            return time.monotonic() - since > _STEADY_SECONDS

        members = []
        try:
            await until(is_steady, seconds=60)
        except AssertionError:
            states = [(m["address"], m["state"], m.get("reason")) for m in members]
            raise AssertionError(f"the {role} members have not come back: {states}") from None

    async def kv(self):
        """Return the prefillers' counts of KV, and of expired KV by request, over all restarts."""
        living = [await self._kv_of(part) for part in self.parts.values() if part.role == PREFILL]
        counts, expired = zip(*living, strict=True)
        return sum(counts, self._kv_of_the_dead), sum(expired, self._expired_on_the_dead)

    async def rooms(self):
        """Count SGLang's legs by role and room over all restarts, and those that wait by engine."""
        legs, waiting = self._legs_of_the_dead.copy(), Counter()
        for part in self.engines_with(*sglang.ROLES[ROOMS]):
            legs += await self._legs_of(part)
            for engine in self.engines_of(part):
                waiting[part.name] += (await engine.get("/sim/stats")).json["rooms_waiting"]
        return legs, waiting

    async def _legs_of(self, part):
        answers = [await engine.get("/sim/rooms") for engine in self.engines_of(part)]
        return Counter((part.role, room) for answer in answers for room in answer.json["used"])

    def logs(self):
        return "".join(path.read_text() for path in self._cluster.directory.glob("*proxy*.log"))

    async def _kv_of(self, part):
        stats = (await self.client_of(part).get("/sim/stats")).json
        return Counter({name: stats[name] for name in _KV_COUNTS}), Counter(
            stats["kv_expired_by_tag"]
        )

    def _release_flags(self, part):
        """An engine gets the weights that are current when it starts."""
        if part.role in (SECOND, LIMITED):
            return ("--vllm-version", "0.36", "--enable-prompt-token-ids")
        if part.role in sglang.EVERY_ROLE:
            weights = self.weights_of_sglang[PLAIN if part.role == PLAIN else ROOMS]
            return ("--weights-version", weights.newest)
        release = self.weights.release
        is_older = (part.name in _OLDER_AT_FIRST) == bool(release % 2)
        weights = ("--root", f"/models/v{release}", "--weights-version", self.weights.newest)
        return (*weights, "--vllm-version", "0.32" if is_older else "0.36")

    def _add_door(self, name, config_path):
        port = free_port()
        usage_log = self._cluster.directory / f"usage of {name}.jsonl"
        flags = ("--config", config_path, "--usage-log", usage_log, "--port", port)
        flags += ("--register-port", self._register_ports[name])
        if self.store:
            flags += ("--keyless-register-port", self._keyless_ports[name])
            flags += (*self.store.flags_for(name), "--workers", WORKERS if name == DOORS[-1] else 1)
        part = self._add(name, FRONT_DOOR, port, "pd_proxy", *flags)
        return Door(part, self.client_of(part), usage_log)

    def _add_prefillers(self):
        named = self._sim("named prefiller", PREFILL, "--stock")
        doors = self._path_to_front_doors("registered prefiller", PREFILL, self._keyless_ports)
        registered = self._sim("registered prefiller", PREFILL, "--pd-proxy", ",".join(doors))
        registered.address = f"{LOOPBACK}:{registered.port}"
        return self._path(FRONT_DOOR, named, named.port)

    def _add_http_node(self):
        first, second = (
            self._sim(f"stock rank {n}", DECODE, "--stock", *_FEW_SEATS) for n in range(2)
        )
        ranks = (self._path("HTTP node", first, first.port), f"{LOOPBACK}:{second.port}")
        node = self._dp_proxy("HTTP node", [f"{LOOPBACK}:{free_port()}"], 0, 0)
        node.command += tuple(f"--rank={rank}" for rank in ranks)
        return self._path(FRONT_DOOR, node, node.port)

    def _add_group(self):
        registers, notifies = [], []
        for name, peer in (("node A", "node B"), ("node B", "node A")):
            register, notify, link, group = (free_port() for _ in range(4))
            doors = self._path_to_front_doors(name, DECODE, self._register_ports)
            node = self._dp_proxy(name, doors, register, notify)
            node.command += ("--advertise", self._path(FRONT_DOOR, node, node.port, link))
            node.command += ("--link-port", link, "--group-port", group)
            node.command += ("--group", "group", "--group-nodes", 2)
            self._path(peer, node, group)
            registers.append(f"{LOOPBACK}:{register}")
            notifies.append(f"{LOOPBACK}:{notify}")
        nodes = ("--dp-proxy", ",".join(registers), "--notify", ",".join(notifies))
        self._sim("lockstep group", DECODE, *nodes, engines=4)

    def _add_independent_node(self):
        ranks = [self._sim_of_second(f"independent rank {n}") for n in range(2)]
        node = self._node_of_independent("independent node", SECOND, ranks)
        node.address = f"{LOOPBACK}:{node.port}"
        node.command += ("--advertise", node.address)
        return node.address

    def _node_of_independent(self, name, deployment, ranks):
        doors = [f"{LOOPBACK}:{port}" for port in self._register_ports.values()]
        node = self._dp_proxy(name, doors, 0, 0)
        node.role = ranks[0].role
        node.command += ("--independent", "--deployment", deployment)
        engines = [engine for rank in ranks for engine in self.engines_of(rank)]
        node.command += tuple(f"--rank={engine.address}" for engine in engines)
        return node

    def _add_sglang(self):
        kv_port = _free_ports_in_a_row(3)
        large = self._sglang_member("sglang prefiller", ROOM_PREFILL, 3, "--kv-port", kv_port)
        # The doors must ask this one for its bootstrap port, which is new at each start.
        small = self._sglang_sim("small sglang prefiller", ROOM_PREFILL)
        small.address = f"{LOOPBACK}:{small.port}"
        prefillers = [f"{large},kv={LOOPBACK}:{kv_port}", small.address]
        decoder = self._sglang_member("sglang decoder", ROOM_DECODE, 2)
        ranks = self._sglang_sim("sglang ranks", ROOM_DECODE, engines=2)
        node, link = self._node_of_independent("sglang node", ROOMS, [ranks]), free_port()
        node.command += ("--advertise", self._path(FRONT_DOOR, node, node.port, link))
        node.command += ("--link-port", link, "--engine-api-key", sglang.KEY)
        plain = [self._sglang_member(f"plain sglang {n}", PLAIN, n) for n in (1, 2)]
        # The limit makes batch work yield. A reload must not ask these decoders to prefill.
        both = {"engine-api-key": sglang.KEY, "max-per-rank": 2, "max-local-prefill": 0}
        return {
            ROOMS: both | {"connector": "sglang", PREFILL: prefillers, DECODE: [decoder]},
            PLAIN: both | {"connector": "none", DECODE: plain},
        }

    def _sglang_member(self, name, role, ranks, *flags):
        part = self._sglang_sim(name, role, "--dp-size", ranks, *flags)
        part.ranks = ranks
        return self._path(FRONT_DOOR, part, part.port) + (f",dp={ranks}" if ranks > 1 else "")

    def _sglang_sim(self, name, role, *flags, engines=1):
        model, connector = (PLAIN, "none") if role == PLAIN else (ROOMS, "sglang")
        flags += ("--stock", "--family", "sglang", "--connector", connector, "--model", model)
        flags += ("--api-key", sglang.KEY, "--admin-api-key", sglang.KEY)
        flags += ("--header-overrides", "--enable-priority-scheduling")
        # A leg that was left in a room must still be there at the end.
        return self._sim(name, role, *flags, "--room-timeout", 86400, engines=engines)

    def _add_canary(self):
        engine = self._sim_of_second(CANARY)
        engine.address = f"{LOOPBACK}:{engine.port}"
        return engine.address

    def _add_limited(self):
        flags = (
            "--stock",
            "--connector",
            "none",
            "--model",
            LIMITED,
            "--step-time",
            limits.STEP_TIME,
        )
        for name in (limits.ENGINE, limits.RESERVE):
            engine = self._sim(name, LIMITED, *flags, "--request-log", self.request_log(name))
            engine.address = f"{LOOPBACK}:{engine.port}"
        addresses = [part.address for part in self.parts.values() if part.role == LIMITED]
        return {"connector": "none", "max-per-rank": limits.PER_RANK, DECODE: addresses}

    def _sim_of_second(self, name):
        flags = ("--stock", "--connector", "none", "--model", SECOND_MODEL, "--enable-scale-out")
        return self._sim(name, SECOND, *flags)

    def _path(self, source, target, *ports):
        relays = [Relay(port) for port in ports]
        target.relays += relays
        self.paths[f"{source} to {target.name}"] = Path(target.role, relays)
        address = f"{RELAY_HOST}:{ports[0]}"
        if source == FRONT_DOOR:
            target.address = address
        return address

    def _path_to_front_doors(self, source, role, ports):
        relays = {name: Relay(port, free_port()) for name, port in ports.items()}
        for name, relay in relays.items():
            self.parts[name].relays.append(relay)
        self.paths[f"{source} to {FRONT_DOOR}"] = Path(role, list(relays.values()))
        return [relay.address for relay in relays.values()]

    def _sim(self, name, role, *flags, engines=1):
        port = _free_ports_in_a_row(engines)
        count = ("--prefillers", engines, "--ranks", 0, "--prefill-port", port)
        if role not in (PREFILL, ROOM_PREFILL):
            count = ("--prefillers", 0, "--ranks", engines, "--rank-port", port)
        times = ("--step-time", STEP_TIME, "--kv-lease", KV_LEASE)
        flags += ("--parser", PARSER)
        # In the first deployment, only prefillers can derender.
        flags += ("--enable-scale-out",) if role == PREFILL else ()
        part = self._add(name, role, port, "lockstep_cli", "sim", *count, *times, *flags)
        part.engines = engines
        return part

    def _dp_proxy(self, name, doors, register_port, notify_port):
        port = free_port()
        ports = ("--port", port, "--register-port", register_port, "--notify-port", notify_port)
        usual = tuple(f"--pd-proxy={door}" for door in doors)
        usual += tuple(f"--{key}={value}" for key, value in PROBES.items())
        usual += ("--cluster-key", CLUSTER_KEY) if self.store else ()
        return self._add(name, DECODE, port, "dp_proxy", *ports, *usual)

    def _add(self, name, role, port, *arguments):
        self.parts[name] = Part(name, role, (sys.executable, "-m", *arguments), port)
        return self.parts[name]


def _role_of(member):
    roles = {SECOND: SECOND, CANARY: SECOND, LIMITED: LIMITED, PLAIN: PLAIN}
    roles[ROOMS] = ROOM_PREFILL if member["role"] == PREFILL else ROOM_DECODE
    return roles.get(member["deployment"], member["role"])


def _ready_path(engine):
    return "/ready" if engine.role in sglang.EVERY_ROLE else "/health"


def _give_more_cpu(pid, has_workers):
    """A door that a starting process starves would be right to shed load. This needs root."""
    with contextlib.suppress(OSError):
        # Linux may share the CPU by session. Five steps give three times as much.
        pathlib.Path(f"/proc/{pid}/autogroup").write_text("-10" if has_workers else "-5")


def _is_alive(process):
    """An orphan stays a zombie where no one reaps it, as in some containers."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _in_service(members):
    return sorted(member["address"] for member in members if _is_in_service(member))


def _is_in_service(member):
    ranks = member.get("ranks", ()) if member.get("independent") else ()
    return all(one["state"] in ("up", "ejected") for one in (member, *ranks))


def _free_ports_in_a_row(count):
    while True:
        first = free_port()
        if all(free_port(port) == port for port in range(first + 1, first + count)):
            return first
