"""Prompts, and the `kv_transfer_params` that a router would send with them."""

import random
import uuid

from transports.address import Address

BLOCK_TOKENS = 16

_random = random.Random(0)


def blocks(count):
    """New tokens that fill `count` blocks."""
    return [_random.randrange(2, 50_000) for _ in range(count * BLOCK_TOKENS)]


def prompt(count):
    """vLLM always computes a prompt's last token, so this has one more than `count` blocks."""
    return [*blocks(count), 7]


def loadable(tokens):
    return (len(tokens) - 1) // BLOCK_TOKENS * BLOCK_TOKENS


def pull_from(address):
    return {"remote_kv_source": _remote(address, uuid.uuid4().hex)}


def fetch_hint(endpoint):
    """The `kv_hints` of Dynamo's router."""
    return hint("kv.fetch", source_control_endpoint=endpoint, block_hashes=[1, 2])


def hint(kind, **payload):
    action = {"action_id": "a", "action_type": kind, "action_version": "1.0", "payload": payload}
    return {"protocol_version": "0.1", "message_id": uuid.uuid4().hex, "actions": [action]}


def handoff_from(address):
    """The parameters of the prefill leg, and those of the decode leg."""
    id = uuid.uuid4().hex
    return {"remote_decoder": {"kv_request_id": id}}, {"remote_prefiller": _remote(address, id)}


def _remote(address, id):
    peer = Address.parse(address)
    return {"kv_request_id": id, "remote_host": peer.host, "remote_port": peer.port}
