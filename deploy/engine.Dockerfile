# An engine's image with kvpeer added. From the root of a clone:
#   docker build -f deploy/engine.Dockerfile -t kvpeer-vllm .
# For SGLang, add --build-arg BASE= with its image of version 1.0.
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}
COPY pyproject.toml README.md /src/
COPY transports /src/transports
COPY p2p /src/p2p
COPY tiering /src/tiering
COPY tools /src/tools
RUN python3 -m pip install --no-cache-dir /src
