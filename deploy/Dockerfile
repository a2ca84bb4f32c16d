# From the root of a clone: docker build --file deploy/Dockerfile --tag lockstep .
FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv /opt/lockstep && /opt/lockstep/bin/pip install --no-cache-dir '/src[otel]'

FROM python:3.11-slim
# The home holds a DP proxy's state file.
RUN useradd --uid 10001 --create-home lockstep
COPY --from=build /opt/lockstep /opt/lockstep
ENV PATH=/opt/lockstep/bin:$PATH
# Nothing outside a container reaches its loopback. Give it keys: see docs/security.md.
ENV LOCKSTEP_PD_HOST=0.0.0.0
ENV LOCKSTEP_DP_HOST=0.0.0.0
# A free port, which is the default, could not be published.
ENV LOCKSTEP_DP_LINK_PORT=30007
ENV LOCKSTEP_DP_GROUP_PORT=30008
# By number, or Kubernetes cannot tell that it is not root.
USER 10001
CMD ["pd-proxy"]
