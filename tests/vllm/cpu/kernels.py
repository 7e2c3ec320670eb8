"""The native CPU kernels that the wheel lacks, in plain PyTorch, under vLLM's names.

A batch has a row for each request. `requests` maps rows to the runner's per-request tables, and
`starts` gives where each row's tokens begin in the flat input.
"""

import torch
from vllm import _cpu_ops

_KERNELS = []


def install():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for function in _KERNELS:
        setattr(_cpu_ops, function.__name__, function)


def kernel(function):
    _KERNELS.append(function)
    return function


def _rows(requests, starts):
    bounds = starts.tolist()
    return [(row, r, bounds[row], bounds[row + 1]) for row, r in enumerate(requests.tolist())]


@kernel
def gather_block_table_cpu(table, out, requests, num_blocks, padded):
    for row, request in enumerate(requests.tolist()):
        out[row, : num_blocks[request]] = table[request, : num_blocks[request]]


@kernel
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, pad):
    slots.fill_(pad)
    for _, request, start, end in _rows(requests, starts):
        if enabled and request >= 0:
            blocks = table[request, positions[start:end] // block_size].long()
            slots[start:end] = blocks * block_size + positions[start:end] % block_size


@kernel
def prepare_prefill_inputs_cpu(inputs, following, requests, starts, tokens, prompt_lens, computed):
    for _, request, start, end in _rows(requests, starts):
        if (done := int(computed[request])) < prompt_lens[request]:
            inputs[start:end] = tokens[request, done : done + end - start]


@kernel
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request, start, end in _rows(requests, starts):
        lengths[row] = computed[request] + end - start
        positions[start:end] = torch.arange(end - start) + computed[request]


@kernel
def combine_sampled_and_draft_tokens_cpu(inputs, requests, last, starts, lengths, prompt_lens, *_):
    for row, request, _, end in _rows(requests, starts):
        if lengths[row] > prompt_lens[request]:
            inputs[end - 1] = int(last[request])
    return starts[1 : len(requests) + 1].long() - 1


@kernel
def post_update_cpu(
    requests, computed, last, bins, sampled, num_sampled, rejected, starts, tokens, lengths
):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        if num_sampled[row]:
            last[request] = tokens[request, lengths[request]] = int(sampled[row, 0])
            lengths[request] += 1
        scheduled = 0 if starts is None else starts[row + 1] - starts[row]
        computed[request] += scheduled - rejected[row]


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    real = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = keys[real], values[real]


@kernel
def cpu_attention_with_kv_cache(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    block_table,
    sliding_window,
    **_,
):
    assert sliding_window == -1
    bounds = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()[: len(bounds) - 1]):
        start, end = bounds[row], bounds[row + 1]
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        causal = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        attended = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None],
            keys,
            values,
            causal,
            scale=scale,
            enable_gqa=True,
        )
        output[start:end] = attended[0].transpose(0, 1)
