# The node, with no engine. From the root of a clone: docker build -f deploy/Dockerfile -t kvpeer .
FROM python:3.12-slim AS build
COPY pyproject.toml README.md /src/
COPY transports /src/transports
COPY p2p /src/p2p
COPY tiering /src/tiering
COPY tools /src/tools
COPY deploy/install-node.sh /src/deploy/
RUN /src/deploy/install-node.sh /opt/kvpeer

FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/kvpeer /opt/kvpeer
ENV PATH=/opt/kvpeer/bin:$PATH
USER 5710:5710
ENTRYPOINT ["kvpeer"]
