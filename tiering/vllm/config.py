"""From vLLM's configuration, stock keys and variables included, to our settings and layout."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace

from msgspec.structs import replace as replace_fields
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import get_none_hash_seed
from vllm.v1.kv_offload.base import Locality, OffloadingSpec
from vllm.v1.kv_offload.file_mapper import FileMapper

from p2p import Layout, Settings
from p2p.interface import (
    MODEL_LABEL,
    STOCK_LABEL,
    WEIGHTS_LABEL,
    abridged,
    digest,
    finding_replicas,
    logger,
)
from tiering.node.parts import Parts
from tiering.vllm import identity
from transports.address import Address, nth_listener

STOCK_KEYS = ("host", "port", "unbound_store_timeout_s", "access_mode", "locality")

_VARIABLES = {
    "VLLM_P2P_MAX_PEERS": "max_peers",
    "VLLM_P2P_HANDSHAKE_TIMEOUT_S": "peer_timeout_s",
    "VLLM_P2P_IDLE_TIMEOUT_S": "idle_timeout_s",
    "VLLM_P2P_TRANSFER_STALL_TIMEOUT_S": "stall_timeout_s",
}
_ZERO_MEANS_NEVER = ("idle_timeout_s", "stall_timeout_s")
_LONGEST_TIMEOUT_S = 86_400


def set_up_replica(
    spec: OffloadingSpec, vllm_config: VllmConfig | None, entry: Mapping[str, object], parts: Parts
) -> tuple[Settings, Parts]:
    """This data-parallel replica's settings, and parts that find the other replicas too."""
    index, count = spec.config.parallel.data_parallel_index, spec.config.parallel.data_parallel_size
    settings = read_settings(entry, index)
    if not settings.peers:
        return settings, parts
    if vllm_config:
        # vLLM tells each replica of a dense model that it is alone. Only this field keeps the size.
        count = max(count, vllm_config.parallel_config.elastic_ep_max_dp_size)
    discovery = finding_replicas(settings, index, max(count, index + 1))
    return settings, replace(parts, discovery=discovery)


def read_settings(entry: Mapping[str, object], data_parallel_index: int) -> Settings:
    """A key of the tier's entry wins over a variable, as in the stock tier."""
    given = {name: value for name, value in entry.items() if value is not None}
    given.pop("revision", None)
    for name in ("disk", "disk_capacity", "max_age_s"):
        if name in given:
            raise ValueError(
                f"PeerTier cannot use {name!r}, since its pool is vLLM's: use PeerConnector, "
                "and give the setting to `kvpeer serve --socket PATH`"
            )
    host, port = given.pop("host", None), given.pop("port", None)
    if "listen" not in given:
        given["listen"] = _stock_address(host, port)
    elif host is not None or port is not None:
        raise ValueError("give either 'listen', or 'host' and 'port', but not both")
    if "unbound_store_timeout_s" in given:
        value = given.pop("unbound_store_timeout_s")
        given = _checked("unbound_store_timeout_s", "hold_timeout_s", value) | given
    for variable, name in _VARIABLES.items():
        if text := os.environ.get(variable):
            is_never = name in _ZERO_MEANS_NEVER and not text.strip("0.")
            given = _checked(variable, name, _LONGEST_TIMEOUT_S if is_never else text) | given

    settings = Settings.parse(given, also_known=(*STOCK_KEYS, "revision"))
    if settings.failure_policy != "recompute":
        raise ValueError("bad setting 'failure_policy': in vLLM a failed load is always recomputed")
    return replace_fields(
        settings,
        listen=nth_listener(settings.listen, data_parallel_index),
        advertise=settings.advertise and nth_listener(settings.advertise, data_parallel_index),
    )


def read_locality(value: object) -> Locality | None:
    """Without one, vLLM lets a tier load for a request whatever localities that allows."""
    locality = Locality.__members__.get(str(value).upper())
    if locality is None and value is not None:
        logger.warning("ignoring bad setting 'locality': expected LOCAL or REMOTE, not %r", value)
    return locality


def describe_blocks(
    spec: OffloadingSpec,
    vllm_config: VllmConfig | None,
    block_bytes: int,
    weights: Callable[[], str | None],
) -> Callable[[], Layout]:
    """The layout is read at each handshake: vLLM sets its hash seed late, and weights change."""
    config = FileMapper.from_offloading_spec("", spec, spec.blocks_per_chunk, True).get_run_config()
    labels = {STOCK_LABEL: _digest(config), MODEL_LABEL: abridged(config.pop("model_name"))}
    fields = {name: str(value) for name, value in config.items()} | labels
    groups = config["kv_cache_groups"]
    fields["kv_cache_groups"] = f"{len(groups)}, with digest {_digest(groups)}"
    fields["group_tokens"] = ",".join(  # With the model, this is enough to derive a prompt's keys.
        f"{group}:{tokens}" for group, tokens in group_tokens(spec).items()
    )
    fields["group_windows"] = ",".join(
        f"{group.group_id}:{window}"
        for group in spec.config.groups
        if (window := group.sliding_window_size_in_chunks) is not None
    )
    if tokens := tokens_per_key(spec):
        fields["tokens_per_key"] = str(max(round(tokens), 1))
    if spec.config.kv_cache_layout:
        fields["kv_cache_layout"] = str(spec.config.kv_cache_layout)
    if vllm_config:
        fields |= identity.describe_engine(vllm_config)
    fingerprint = _digest(config)
    return lambda: Layout(
        block_bytes, fingerprint, get_none_hash_seed(), {**fields, WEIGHTS_LABEL: weights() or ""}
    )


def group_tokens(spec: OffloadingSpec) -> dict[int, int]:
    """The tokens in a block of each group."""
    return {g.group_id: g.tokens_per_block * spec.blocks_per_chunk for g in spec.config.groups}


def tokens_per_key(spec: OffloadingSpec) -> float | None:
    """What one loaded key saves. A sliding window's few keys do not grow with the prompt."""
    keys_per_token: float = sum(
        1 / (group.tokens_per_block * spec.blocks_per_chunk)
        for group in spec.config.groups
        if group.sliding_window_size_in_chunks is None
    )
    return 1 / keys_per_token if keys_per_token else None


def _stock_address(host: object, port: object) -> str:
    host = os.environ.get("VLLM_P2P_SIDE_CHANNEL_HOST", "localhost") if host is None else host
    port = os.environ.get("VLLM_P2P_SIDE_CHANNEL_PORT", 5710) if port is None else port
    if not isinstance(host, str):
        raise ValueError(f"bad setting 'host': expected text, not {host!r}")
    if not str(port).strip().isdecimal():
        raise ValueError(f"bad setting 'port': expected a number, not {port!r}")
    try:
        return str(Address(host.removeprefix("[").removesuffix("]"), int(str(port))))
    except ValueError as error:
        raise ValueError(f"bad setting 'host' or 'port': {error}") from None


def _checked(source: str, name: str, value: object) -> dict[str, object]:
    try:
        return {name: getattr(Settings.parse({name: value}), name)}
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _digest(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True, separators=(",", ":")))
