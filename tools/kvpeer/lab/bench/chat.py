"""What users feel: multi-turn chat on two real `vllm serve` processes behind round-robin.

One contestant's servers run at a time, since six would not fit in most machines.
"""

import json
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.error import HTTPError

from kvpeer.child import Child
from kvpeer.console import Failure, cause, note
from kvpeer.lab.bench.connector import Node
from kvpeer.lab.bench.results import Headline, Options, Row, figure, take_turns, timings
from kvpeer.lab.bench.servers import VllmServer, attached_to, with_tier
from kvpeer.lab.vllm_host import PEER_TIER, free_port

ALONE, TIER, CONNECTOR = "no sharing", "PeerTier", "PeerConnector"
SERVERS = 2
TURNS = 4  # With the next two, a conversation fits in 2,048 tokens.
SENTENCES = 16  # In a message, of about 13 tokens each.
REPLY_TOKENS = 16
COLD_PROMPTS_PER_REPEAT = 4  # A search is small beside a prefill's noise.
NO_SEARCH = {"kv_load_tiers": [{"locality": "LOCAL"}]}
QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}

Messages = list[dict[str, str]]


class Reply(NamedTuple):
    first_token_s: float
    computed_tokens: int  # Of the prompt.
    text: str


def run(options: Options) -> Iterator[Row | Headline]:
    # With an odd number, round-robin sends each turn to the server that did not have the last.
    conversations = options.repeats | 1
    replies: dict[str, list[Reply]] = {}
    for name, flag in {ALONE: None, TIER: "kvpeer", CONNECTOR: CONNECTOR}.items():
        if flag and not options.wants(flag):
            continue
        with ExitStack() as stack:
            note(f"starting {SERVERS} servers for {name}")
            servers = _start_servers(options, stack, name)
            writer = random.Random(0)  # Each contestant is sent the same messages.
            _converse(servers, writer, conversations=1)  # To warm up, and for the peers to meet.
            replies[name] = _converse(servers, writer, conversations)
            if name != ALONE:
                yield from _cold_prompts(options, servers[0], writer, name)

    case = f"{conversations} x {TURNS} turns"
    later = {name: [r.first_token_s for r in replies[name][conversations:]] for name in replies}
    for row in timings("chat", f"{case}, first token of later turns", later, ALONE):
        yield row
        if row.contestant != ALONE:
            yield Headline.speed(f"Chat with {row.contestant}, first token", row)
    computed = {name: sum(reply.computed_tokens for reply in replies[name]) for name in replies}
    for name, tokens in computed.items():
        row = figure("chat", f"{case}, prompt tokens computed", name, "tokens", tokens)
        yield (row := replace(row, baseline=ALONE, ratio=computed[ALONE] / tokens))
        if name != ALONE:
            yield Headline.cost(f"Chat with {name}, computed", row, "the tokens")
    for name in list(replies)[1:]:
        differ = sum(a.text != b.text for a, b in zip(replies[name], replies[ALONE], strict=True))
        yield figure("chat", f"{case}, replies that sharing changed", name, "replies", differ)


def _start_servers(options: Options, stack: ExitStack, name: str) -> list[VllmServer]:
    folder = Path(stack.enter_context(TemporaryDirectory()))
    ports = [free_port() for _ in range(SERVERS)]
    peers = [f"127.0.0.1:{port}" for port in ports]
    servers = []
    for port, address in zip(ports, peers, strict=True):
        transfer = None
        if name == TIER:
            tier = {"host": "127.0.0.1", "port": port, "peers": peers, "locality": "REMOTE"}
            transfer = with_tier({**PEER_TIER, **tier}, options.most_bytes)
        elif name == CONNECTOR:  # A node for each, as if they were on two hosts.
            socket, settings = folder / str(port), {"listen": address, "peers": peers}
            stack.enter_context(Child(Node, socket, options.most_bytes, settings)).call("address")
            transfer = attached_to(socket)
        arguments = [options.model, *options.serve_arguments]
        servers.append(VllmServer(arguments, transfer, QUIET, folder / f"{port}.log"))
        stack.callback(servers[-1].kill)
    for server in servers:
        server.wait_until_ready()
    return servers


def _converse(
    servers: Sequence[VllmServer], writer: random.Random, conversations: int
) -> list[Reply]:
    """Every conversation's first turn, then every second turn, and so on, one request at a time."""
    histories: list[Messages] = [[] for _ in range(conversations)]
    replies = []
    for history, server in zip(histories * TURNS, cycle(servers)):
        history.append(_message(writer))
        replies.append(_ask(server, history, REPLY_TOKENS))
        history.append({"role": "assistant", "content": replies[-1].text})
    return replies


def _cold_prompts(
    options: Options, server: VllmServer, writer: random.Random, name: str
) -> Iterator[Row | Headline]:
    """Prompts that nobody holds. Every other one forbids a search, so drift falls on both."""

    def first_token(params: Mapping[str, object] | None) -> float:
        return _ask(server, [_message(writer)], 1, params).first_token_s

    contestants = {"no search": partial(first_token, NO_SEARCH), name: partial(first_token, None)}
    seconds = take_turns(contestants, options.repeats * COLD_PROMPTS_PER_REPEAT, warm_ups=1)
    yield from (rows := timings("chat", f"a cold prompt on {name}", seconds, "no search"))
    yield Headline.cost(f"A cold prompt with {name}", rows[-1], "the time")


def _message(writer: random.Random) -> dict[str, str]:
    days = (f"On day {day} we walked {writer.randrange(2, 30)} miles." for day in range(SENTENCES))
    text = f"Trip {writer.randrange(10**9)}. {' '.join(days)} Which day was the hardest?"
    return {"role": "user", "content": text}


def _ask(
    server: VllmServer, messages: Messages, tokens: int, params: Mapping[str, object] | None = None
) -> Reply:
    body = {"messages": messages, "temperature": 0, "max_tokens": tokens, "stream": True}
    body |= {"stream_options": {"include_usage": True}, "kv_transfer_params": params}
    started_at = time.perf_counter()
    try:
        with server.send("/v1/chat/completions", **body) as response:
            # vLLM sends nothing until it has the first token.
            events = [
                (time.perf_counter() - started_at, json.loads(line.removeprefix(b"data: ")))
                for line in response
                if line.startswith(b"data: {")
            ]
    except HTTPError as error:
        raise Failure(f"vllm serve refused a request: {error.read().decode()}") from None
    except OSError as error:
        raise Failure(f"vllm serve did not answer: {cause(error)}") from None
    if not events or not (usage := events[-1][1].get("usage")):
        raise Failure(f"vllm serve broke off a reply: {events[-1:]}")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    parts = [c["delta"].get("content") or "" for _, event in events for c in event["choices"]]
    return Reply(events[0][0], usage["prompt_tokens"] - cached, "".join(parts))
