# Runs two PD proxies over Valkey, and a DP proxy, with simulated engines:
#   docker compose --file deploy/compose.yaml up --build
# `depends_on` makes the services stop in the order PD proxies, DP proxy, engines. Each proxy can
# therefore drain while the services behind it are still running.

# Every service of ours has its own `build`, so Compose never tries to pull the image from a
# registry. The builds share one cache.
x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile

# The simulated engines have no cluster key, so the proxies admit this network instead. Only these
# services are on it. If the addresses are in use on your host, pick others.
networks:
  default:
    ipam:
      config: [{subnet: &subnet 172.30.57.0/24}]

x-front-door: &front-door
  build: *build
  command: pd-proxy --config /etc/lockstep/pd-proxy.yaml --keyless-register-port 30003
  environment:
    LOCKSTEP_PD_ALLOW_NETWORK: *subnet
    # Set CLUSTER_KEY and STORE_PASSWORD before anything else can reach this network.
    LOCKSTEP_PD_CLUSTER_KEY: &cluster-key ${CLUSTER_KEY:-the-example-s-cluster-key}
    LOCKSTEP_PD_SHARED_STATE: valkey://:${STORE_PASSWORD:-example}@valkey:6379
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:10001/health')"]
    interval: 5s
  stop_grace_period: 40s
  depends_on: [dp-proxy, valkey]

volumes: {pd-state: {}, second-pd-state: {}, dp-state: {}}

services:
  pd-proxy:
    <<: *front-door
    # Mount the directory. A mounted file would stay the old one after an editor has replaced it.
    volumes:
      - ./compose:/etc/lockstep:ro
      # The tenants' key files, which user 10001 must be able to read.
      # - /etc/lockstep/keys:/keys:ro
      - pd-state:/home/lockstep/.local/state/lockstep
    # The proxy has no API key, so its port is published only on loopback.
    ports: ["127.0.0.1:10001:10001"]

  second-pd-proxy:
    <<: *front-door
    volumes:
      - ./compose:/etc/lockstep:ro
      # - /etc/lockstep/keys:/keys:ro
      - second-pd-state:/home/lockstep/.local/state/lockstep
    ports: ["127.0.0.1:10002:10001"]

  # It saves nothing, because the PD proxies refill it.
  valkey:
    image: valkey/valkey:9.1
    command: valkey-server --save "" --requirepass ${STORE_PASSWORD:-example}

  dp-proxy:
    build: *build
    # These simulated ranks share a collective, so there is no --independent.
    command: >-
      dp-proxy --pd-proxy pd-proxy:30002 --pd-proxy second-pd-proxy:30002
      --dp-size 4 --drain-timeout 30
    environment:
      LOCKSTEP_DP_ALLOW_NETWORK: *subnet
      LOCKSTEP_DP_CLUSTER_KEY: *cluster-key
    volumes: ["dp-state:/home/lockstep/.local/state/lockstep"]
    stop_grace_period: 40s
    depends_on: [engines]

  engines:
    build: *build
    # The engines register under their --host, so the proxies must be able to resolve that name.
    hostname: engines
    command: >-
      lockstep sim --host engines --prefillers 2 --ranks 4
      --pd-proxy pd-proxy:30003,second-pd-proxy:30003
      --dp-proxy dp-proxy:30006 --notify dp-proxy:30005
