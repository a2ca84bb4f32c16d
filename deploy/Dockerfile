# Build from the repository root: docker build --file deploy/Dockerfile --tag lockstep .
FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv /opt/lockstep && /opt/lockstep/bin/pip install --no-cache-dir '/src[otel,valkey]'

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home lockstep
COPY --from=build /opt/lockstep /opt/lockstep
ENV PATH=/opt/lockstep/bin:$PATH
# Listen on all interfaces, because nothing outside a container can reach its loopback address.
# Other hosts can register only with a cluster key or an allowed network: see docs/security.md.
ENV LOCKSTEP_PD_HOST=0.0.0.0
ENV LOCKSTEP_DP_HOST=0.0.0.0
# These two ports are random by default. They are fixed here so that they can be published.
ENV LOCKSTEP_DP_LINK_PORT=30007
ENV LOCKSTEP_DP_GROUP_PORT=30008
# Kubernetes needs a numeric user id to verify `runAsNonRoot`.
USER 10001
# This is the proxies' state directory. A new volume that is mounted here takes over its owner.
RUN mkdir --parents --mode 700 /home/lockstep/.local/state/lockstep
CMD ["pd-proxy"]
