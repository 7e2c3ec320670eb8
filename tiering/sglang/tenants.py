"""Whose a page is. SGLang tells a back end no salts, so they are read as its tree takes them in."""

from collections import OrderedDict
from functools import cache, wraps
from typing import Any

from p2p.interface import tenant_for

MAX_PROMPTS = 1 << 17  # Those with first pages of their own, that SGLang may be yet to store.

_by_first_page: OrderedDict[str, int] = OrderedDict()


def tenant_of_prompt(first_page: str) -> int:
    return _by_first_page.get(first_page, 0)


@cache
def watch_salts() -> None:
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
    from sglang.srt.mem_cache.utils import get_storage_hash_str

    insert = UnifiedRadixCache.insert

    @wraps(insert)
    def note_and_insert(tree: Any, params: Any) -> Any:
        key, size = params.key, tree.page_size
        if key is not None and key.cache_salt and len(key) >= size:
            tree.hicache_storage_pass_prefix_keys = True  # So each store names its first page.
            first, _ = key[: size + 1].maybe_to_bigram_view(tree.tree_core.is_eagle)
            (page,) = get_storage_hash_str(first[:size], page_size=size)
            _by_first_page[page] = tenant_for(key.cache_salt)
            _by_first_page.move_to_end(page)
            if len(_by_first_page) > MAX_PROMPTS:
                _by_first_page.popitem(last=False)
        return insert(tree, params)

    UnifiedRadixCache.insert = note_and_insert
