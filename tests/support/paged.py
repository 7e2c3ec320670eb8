"""An engine's paged KV tensors, filled so that every element says where it belongs."""

import math

import torch

LAYERS, PAGES, TOKENS, DIM = 3, 24, 4, 8
EMPTY = -1


def whole_kv(blocks, kv_heads, planes=2):
    """A prompt's KV, as [layer][kv][block][token][head][dim]. No two elements are equal."""
    shape = (LAYERS, planes, blocks, TOKENS, kv_heads, DIM)
    return torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)


def paged(kv, block_table, layout):
    """A tensor for each layer, with the first blocks of `kv` in `block_table`'s pages."""
    layers = []
    for layer in kv:
        pages = torch.full((len(layer), PAGES, *layer.shape[2:]), EMPTY).to(kv.dtype)
        for block, page in enumerate(block_table):
            pages[:, page] = layer[:, block]
        axes = "".join(name[0] for name in layout.split())
        pages = pages[0, :, :, 0] if axes == "btd" else torch.einsum(f"kbthd->{axes}", pages)
        layers.append(pages.contiguous())
    return layers
