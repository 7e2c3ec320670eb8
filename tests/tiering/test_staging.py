import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.support.handoff import prompt
from tests.support.paged import DIM, LAYERS, PAGES, TOKENS, paged, whole_kv
from tiering import Layout, Shard, Tier
from tiering.staging import HEAD_MAJOR, LATENT, TOKEN_MAJOR, Staging

BLOCK_FIRST = "block kv token head dim"
KEYS = prompt("main", 7)
SOURCES, TARGETS = [9, 2, 23, 0, 11, 5, 6], [3, 4, 20, 1, 17, 8, 0]
KV = whole_kv(len(KEYS), kv_heads=4)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])]


@pytest.fixture(scope="module")
def tier_for():
    """An empty tier for a staging's blocks. Tiers are reused, since each takes a while to close."""
    tiers = {}

    def tier_for(staging, slots=64):
        size = staging.block_bytes
        if (size, slots) not in tiers:
            tiers[size, slots] = stack.enter_context(Tier(staging.model("test"), slots * size))
        tiers[size, slots].clear()
        return tiers[size, slots]

    with ExitStack() as stack:
        yield tier_for


def engine(kv, block_table, layout=TOKEN_MAJOR, device="cpu", **options):
    layers = [layer.to(device) for layer in paged(kv, block_table, layout)]
    return layers, Staging(layers, layout, **options)


def same_bits(layers, expected):
    pairs = zip(layers, expected, strict=True)
    return all(torch.equal(a.cpu().view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_bytes", [1, 9 * 1024, "1MiB"], ids=["one", "three", "all"])
@pytest.mark.parametrize("source_layout", [TOKEN_MAJOR, HEAD_MAJOR, BLOCK_FIRST])
@pytest.mark.parametrize("target_layout", [TOKEN_MAJOR, HEAD_MAJOR])
def test_blocks_reach_their_pages_in_any_layout_and_nothing_else_changes(
    tier_for, device, batch_bytes, source_layout, target_layout
):
    _, source = engine(KV, SOURCES, source_layout, device, batch_bytes=batch_bytes)
    layers, target = engine(KV, [], target_layout, device, batch_bytes=batch_bytes)
    assert source.model("test") == target.model("test")
    tier = tier_for(source)
    assert source.gather(tier, KEYS, SOURCES) == 7
    assert target.scatter(tier, KEYS, torch.tensor(TARGETS, dtype=torch.int32, device=device)) == 7
    assert same_bits(layers, paged(KV, TARGETS, target_layout))
    assert tier.status().pool.pinned == 0


def test_a_slot_is_layer_kv_head_token_dim(tier_for):
    _, staging = engine(KV, SOURCES, shard=Shard(4, heads_per_group=2))
    tier = tier_for(staging)
    staging.gather(tier, KEYS, SOURCES)
    with tier.get(staging.shard.keys(KEYS[5:6])) as groups:
        assert groups[1].tobytes() == KV[:, :, 5, :, 2:4].transpose(2, 3).numpy().tobytes()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_a_latent_tensor_keeps_every_bit_even_of_a_nan(tier_for, device, dtype):
    shape = (LAYERS, PAGES, TOKENS, DIM * dtype.itemsize)
    noise = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    noise[:, :, 0] = 0xFF
    sources, targets = noise.view(dtype).to(device), torch.zeros_like(noise).view(dtype).to(device)
    source, target = Staging(sources, LATENT), Staging(targets, LATENT)
    tier = tier_for(source)
    source.gather(tier, KEYS, SOURCES)
    assert target.scatter(tier, KEYS, TARGETS) == 7
    expected = torch.zeros_like(noise)
    expected[:, TARGETS] = noise[:, SOURCES]
    assert same_bits(targets, expected)


def test_keys_and_values_may_be_separate_tensors(tier_for):
    planes = [plane for layer in paged(KV, SOURCES, TOKEN_MAJOR) for plane in layer]
    source = Staging(planes, "block token head dim")
    layers, target = engine(KV, [], HEAD_MAJOR)
    assert source.model("test") == target.model("test")
    source.gather(tier := tier_for(source), KEYS, SOURCES)
    target.scatter(tier, KEYS, TARGETS)
    assert same_bits(layers, paged(KV, TARGETS, HEAD_MAJOR))


def test_tensors_made_in_inference_mode_can_be_written(tier_for):
    with torch.inference_mode():
        (_, source), (layers, target) = engine(KV, SOURCES), engine(KV, [])
    source.gather(tier := tier_for(source), KEYS, SOURCES)
    target.scatter(tier, KEYS, TARGETS)
    assert same_bits(layers, paged(KV, TARGETS, TOKEN_MAJOR))


def test_start_skips_the_blocks_before_it(tier_for):
    (_, source), (layers, target) = engine(KV, SOURCES), engine(KV, [])
    tier = tier_for(source)
    assert source.gather(tier, KEYS, [-1, -1, *SOURCES[2:]], start=2) == 5
    assert target.scatter(tier, KEYS, TARGETS) == 0
    assert target.scatter(tier, KEYS, TARGETS, start=3) == 4
    assert same_bits(layers, paged(KV[:, :, 3:], TARGETS[3:], TOKEN_MAJOR))
    assert source.gather(tier, [], []) == target.scatter(tier, [], []) == 0


def test_only_the_head_groups_that_the_pool_lacks_are_copied(tier_for):
    _, one_head = engine(-KV[..., 1:2, :], SOURCES, shard=Shard(4, rank=1, ranks=4))
    _, source = engine(KV, SOURCES, batch_bytes=9 * 1024)
    layers, target = engine(KV, [])
    tier = tier_for(source)
    one_head.gather(tier, KEYS[:5], SOURCES)
    assert source.gather(tier, KEYS, SOURCES) == target.scatter(tier, KEYS, TARGETS) == 7
    expected = KV.clone()
    expected[:, :, :5, :, 1] *= -1
    assert same_bits(layers, paged(expected, TARGETS, TOKEN_MAJOR))


def test_a_full_pool_takes_whole_leading_blocks_and_an_offer_holds_them(tier_for):
    (_, source), (layers, target) = engine(KV, SOURCES), engine(KV, [])
    tier = tier_for(source, slots=14)  # Three and a half blocks.
    with tier.offer() as offer:
        assert source.gather(tier, KEYS, SOURCES, offer=offer) == 3
        assert source.gather(tier, prompt("other", 7), SOURCES) == 0
    assert target.scatter(tier, KEYS, TARGETS) == 3
    assert same_bits(layers, paged(KV, TARGETS[:3], TOKEN_MAJOR))


@pytest.mark.parametrize("heads_per_group", [1, 4])
@pytest.mark.parametrize("is_handoff", [True, False], ids=["claim", "load"])
def test_one_rank_needs_only_the_models_keys(tier_for, heads_per_group, is_handoff):
    shard = Shard(4, heads_per_group=heads_per_group)
    (_, source), (layers, target) = engine(KV, SOURCES, shard=shard), engine(KV, [], shard=shard)
    producer, consumer = tier_for(source), tier_for(source, slots=63)
    keys = source.model("test").keys(range(8 * TOKENS))
    with producer.offer() as offer:
        source.gather(producer, keys[:7], SOURCES, offer=offer)
    assert consumer.lookup(keys, producer.address).result().hits == [True] * 7 + [False]

    load = (
        consumer.claim(offer.remote, keys) if is_handoff else consumer.load(keys, producer.address)
    )
    with load:
        result = load.result()
        assert (result.requested, result.usable, result.fetched, load.progress) == (8, 7, 7, 7)
        assert consumer.match(keys) == target.scatter(consumer, keys[:7], TARGETS) == 7
    assert same_bits(layers, paged(KV, TARGETS, TOKEN_MAJOR))


@pytest.mark.gpu
@needs_cuda
def test_copies_keep_their_order_with_the_engines_stream(tier_for):
    (sources, source), (layers, target) = (engine(KV, [], device="cuda") for _ in range(2))
    tier = tier_for(source)
    computed = [layer.cuda() for layer in paged(KV, SOURCES, TOKEN_MAJOR)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for layer, values in zip(sources, computed, strict=True):
            layer.copy_(values)
        source.gather(tier, KEYS, SOURCES)
        target.scatter(tier, KEYS, TARGETS)
        assert same_bits(layers, paged(KV, TARGETS, TOKEN_MAJOR))


@pytest.mark.parametrize(
    ("table", "start", "cause"),
    [
        (TARGETS[:6], 0, "6 entries for 7 keys"),
        ([*TARGETS[:6], PAGES], 0, "block 24 is outside the engine's 24"),
        ([*TARGETS[:6], -1], 0, "block -1 is outside"),
        ([*TARGETS[:6], 3], 0, "names a block twice"),
        ([TARGETS], 0, "one row of integers"),
        ([0.5] * 7, 0, "one row of integers"),
        (TARGETS, 8, "start is 8"),
    ],
)
def test_a_bad_block_table_is_named_before_anything_is_written(tier_for, table, start, cause):
    (_, source), (layers, target) = engine(KV, SOURCES), engine(KV, [])
    source.gather(tier := tier_for(source), KEYS, SOURCES)
    with pytest.raises(ValueError, match=cause):
        target.scatter(tier, KEYS, table, start)
    assert same_bits(layers, paged(KV, [], TOKEN_MAJOR))


LAYER = torch.zeros(2, PAGES, TOKENS, 4, DIM)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([],), "layers are empty"),
        (([LAYER, LAYER.half()],), "layer 1 is .*float16"),
        (([LAYER], LATENT), "cannot be 'block token dim'"),
        (([LAYER], "kv block token token dim"), "once each"),
        (([LAYER], TOKEN_MAJOR, Shard(4, 0, 2)), "have 4 heads, and the shard 2"),
    ],
)
def test_tensors_that_cannot_be_staged_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Staging(*arguments)


def test_a_tier_for_other_blocks_is_refused():
    with Tier(Layout(64), 64) as tier, pytest.raises(ValueError, match=r"from Staging\.model"):
        Staging([LAYER]).gather(tier, KEYS, SOURCES)


def test_importing_tiering_does_not_import_torch():
    code = "import sys, tiering; tiering.Ranks; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
