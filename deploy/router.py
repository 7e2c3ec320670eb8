#!/usr/bin/env python3
"""An example router for vLLM's /v1/completions, with nothing beyond Python's own library.

It asks a kvpeer node who holds each prompt, and sends the request to an engine on that host. If
those are much busier than another, it goes there, and names the holder to pull from. It does not
stream, and has no retries.
"""

import argparse
import json
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

SLACK = 2  # How many more requests than the idlest engine one may have, and still be preferred.
direct = build_opener(ProxyHandler({}))


def post(url: str, body: object, timeout_s: float, token: str = "") -> bytes:
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    with direct.open(Request(url, json.dumps(body).encode(), headers), timeout=timeout_s) as reply:
        return bytes(reply.read())


class Router:
    def __init__(self, route: str, node_of: dict[str, str]) -> None:
        self.route, self.node_of = route, node_of
        self.running = dict.fromkeys(node_of, 0)  # The one that was used longest ago comes first.
        self.lock = threading.Lock()

    def holders(self, request: dict) -> dict[str, int]:
        """The tokens that each node holds. Without an answer, the request is served anyway."""
        model, tokens = request.get("model"), request.get("prompt")
        with suppress(OSError):
            if isinstance(tokens, str):
                url = f"{next(iter(self.node_of))}/tokenize"
                tokens = json.loads(post(url, {"model": model, "prompt": tokens}, 5))["tokens"]
            question = {"model": model, "token_ids": tokens, "salt": request.get("cache_salt")}
            answer = json.loads(post(self.route, question, 1, os.environ.get("KVPEER_TOKEN", "")))
            return {row["address"]: row["tokens"] for row in reversed(answer["holders"])}
        return {}

    def complete(self, request: dict) -> bytes:
        held = self.holders(request)
        with self.lock:
            most = min(self.running.values()) + SLACK
            willing = [engine for engine, count in self.running.items() if count <= most]
            engine = max(willing, key=lambda e: (held.get(self.node_of[e], 0), -self.running[e]))
            self.running[engine] = self.running.pop(engine) + 1
        holder = max(held, key=held.__getitem__, default="")
        if held.get(holder, 0) > held.get(self.node_of[engine], 0):
            host, _, port = holder.rpartition(":")
            source = {"remote_host": host.strip("[]"), "remote_port": int(port)}
            request["kv_transfer_params"] = {"remote_kv_source": source}
        try:
            return post(f"{engine}/v1/completions", request, 600)
        finally:
            with self.lock:
                self.running[engine] -= 1


class Handler(BaseHTTPRequestHandler):
    router: Router

    def do_POST(self) -> None:
        if self.path != "/v1/completions":
            return self.send_error(404)
        try:
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            status, body = 200, self.router.complete(dict(request))
        except HTTPError as error:
            status, body = error.code, error.read()
        except OSError as error:
            return self.send_error(502, explain=str(error))
        except (ValueError, TypeError) as error:
            return self.send_error(400, explain=str(error))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)
        return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080, help="on 127.0.0.1")
    parser.add_argument("--route", required=True, help="such as http://10.0.0.5:9710/holders")
    parser.add_argument(
        "engines", nargs="+", metavar="URL=NODE", help="each with its node's address"
    )
    flags = parser.parse_args()
    Handler.router = Router(flags.route, dict(pair.split("=") for pair in flags.engines))
    with ThreadingHTTPServer(("127.0.0.1", flags.port), Handler) as server:
        print(f"listening on 127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
