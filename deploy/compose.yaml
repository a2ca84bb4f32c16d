# Both proxies with simulated engines: docker compose --file deploy/compose.yaml up --build
# Services stop in the reverse of `depends_on`, so each outlives the drain of the one before it.

# Each service builds for itself, from one cache, so that none tries to pull an image.
x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile

services:
  pd-proxy:
    build: *build
    command: pd-proxy --prefill-policy prefix --decode-policy least-tokens --drain-timeout 30
    # There is no key, so only this machine gets in.
    ports: ["127.0.0.1:10001:10001"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:10001/health')"]
      interval: 5s
    stop_grace_period: 40s
    depends_on: [dp-proxy]

  dp-proxy:
    build: *build
    command: dp-proxy --pd-proxy pd-proxy:30002 --dp-size 4 --drain-timeout 30
    stop_grace_period: 40s
    depends_on: [engines]

  engines:
    build: *build
    # They announce their --host, so it is the name by which the proxies reach them.
    hostname: engines
    command: >-
      lockstep sim --host engines --prefillers 2 --ranks 4
      --pd-proxy pd-proxy:30002 --dp-proxy dp-proxy:30006 --notify dp-proxy:30005
