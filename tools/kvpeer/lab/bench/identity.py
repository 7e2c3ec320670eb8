"""What it costs to know a model by its contents: its files, its live weights, and each request.

Files are read from the page cache, as they are just after an engine has loaded them, and
`sha256sum` reads the same files with as many processes as there are cores. A pass over the weights
is a sum of their values. The model is the one that `--model` names.
"""

import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

from kvpeer.lab.bench.results import Options, Row, timings
from kvpeer.models import load_model
from p2p.interface import masked
from tiering.identity import files

PROMPT_TOKENS, NEW_TOKENS = 512, 16


def run(options: Options) -> Iterator[Row]:
    import torch

    from tiering.hf.weights import ModelWeights
    from tiering.identity.tensors import sum_tensors

    model = load_model(options.model, "float32")

    def race(case: str, **contestants: Callable[[], object]) -> Iterator[Row]:
        seconds: dict[str, list[float]] = {name: [] for name in contestants}
        for _ in range(options.repeats):
            for name, contestant in contestants.items():
                started_at = time.perf_counter()
                contestant()
                seconds[name].append(time.perf_counter() - started_at)
        yield from timings("identity", case, seconds, baseline=next(iter(contestants)))

    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, XDG_CACHE_HOME=name):
        folder, piece = Path(name), os.urandom(1 << 20)
        shards = [folder / f"{number}.safetensors" for number in range(files.READERS)]
        for shard in shards:
            shard.write_bytes(piece * max(options.most_bytes // len(shards) // len(piece), 1))

        def sha256sum() -> None:
            started = [subprocess.Popen(["sha256sum", s], stdout=subprocess.PIPE) for s in shards]
            for process in started:
                process.communicate()

        def first_reading() -> None:
            for shard in shards:
                shard.touch()
            files.digest_weights(folder, math.inf)

        yield from race("a folder, at first", sha256sum=sha256sum, kvpeer=first_reading)
        yield from race("a folder, again", kvpeer=lambda: files.digest_weights(folder, math.inf))
        if options.model != "builtin":
            yield from race(
                "the model's files, again",
                kvpeer=lambda: files.digest_weights(files.find_model(options.model), math.inf),
            )

    tensors, weights = model.state_dict(), ModelWeights(model, None)
    weights.name()
    yield from race(
        "live weights, at a change",
        one_pass=lambda: [tensor.sum() for tensor in tensors.values()],
        kvpeer=lambda: sum_tensors(tensors),
    )

    def look_as_prompt_cache_does() -> None:
        for is_close in [True] * 3 + [False] * 2 * NEW_TOKENS:
            weights.name(is_close)

    prompt, hashes = torch.ones(1, PROMPT_TOKENS, dtype=torch.long), [bytes(32)] * PROMPT_TOKENS
    yield from race(
        "a request, with no change",
        request=lambda: model.generate(
            prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
        ),
        PromptCache=look_as_prompt_cache_does,
        vLLM=lambda: masked(hashes[: PROMPT_TOKENS // 16 + 3 * NEW_TOKENS], "weights"),
    )
