# One image for the node and its engines, since they must speak the same version over the socket.
# Build it from the root of a clone: docker build --file deploy/Dockerfile --tag kvpeer .
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

COPY pyproject.toml README.md /src/
COPY transports /src/transports
COPY p2p /src/p2p
COPY tiering /src/tiering
COPY tools /src/tools
RUN python3 -m pip install --no-cache-dir '/src[redis]'

ENTRYPOINT ["kvpeer"]
