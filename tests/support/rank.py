"""One rank of a tensor-parallel engine, to run in a process of its own."""

import random

import torch.distributed as dist

from tests.support.handoff import WAIT_S, Side, join_gloo
from tests.support.paged import PAGES, paged, whole_kv
from tiering import Layout, Ranks, Shard, attach, parse_params
from tiering.staging import LATENT, Staging

BLOCKS = 6
PREFILL = {"do_remote_decode": True, "remote_host": None, "remote_port": None}


def block_table(seed):
    return random.Random(seed).sample(range(PAGES), BLOCKS)


def model_kv(kv_heads, layout):
    return whole_kv(BLOCKS, kv_heads, planes=1 if layout == LATENT else 2)


class Rank(Side):
    def __init__(self, store, rank, size):
        self.rank, self.size = rank, size
        self.group = join_gloo(store, rank, size)

    def start(self, kv_heads, layout, heads_per_group, is_producer, slots, timeout_s, settings):
        shard = Shard(kv_heads, self.rank, self.size, heads_per_group)
        self.table = block_table("producer" if is_producer else "consumer")
        kv = model_kv(kv_heads, layout)[..., shard.heads.start : shard.heads.stop, :]
        self.layers = paged(kv, self.table if is_producer else [], layout)
        self.staging = Staging(self.layers, layout, shard)
        self.open(self.staging.model("test").layout, slots, settings)
        dist.barrier()  # Start-up may take longer than `timeout_s`.
        self.ranks = Ranks(self.tier, shard, self.group, timeout_s)

    def attach(self, path):
        self.tier = attach(Layout(64), path)
        self.ranks = Ranks(self.tier, Shard(1, self.rank, self.size), self.group, WAIT_S)

    def addresses(self):
        return [remote.address for remote in self.ranks.remotes("main")]

    def layout(self):
        return self.tier.layout

    def prefill(self, id, keys):
        """The parameters for the consumer."""
        with self.tier.offer(id) as offer:
            self.staging.gather(self.tier, keys, self.table, offer=offer)
        self.status()  # The tier's thread has now seen all of that.
        return parse_params(PREFILL).reply(*self.ranks.remotes(id))

    def claim(self, params, keys):
        self.load = self.ranks.claim(parse_params(params).producers, keys)

    def release(self, params):
        self.ranks.release(parse_params(params).producers)

    def on_load(self, method, *arguments):
        return getattr(self.load, method)(*arguments)

    def decode(self, keys):
        """The agreed result, and this rank's tensors afterwards."""
        with self.load:
            result = self.load.agree(WAIT_S)
            assert (
                self.staging.scatter(self.tier, keys[: result.usable], self.table) == result.usable
            )
        return result, [layer.numpy() for layer in self.layers]
