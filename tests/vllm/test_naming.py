"""What `Naming` does in states that no CPU engine can reach, with a scripted engine."""

from unittest.mock import create_autospec

import pytest
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request, RequestStatus

from tiering.identity.tensors import Sum
from tiering.identity.weights import Checkpoints
from tiering.vllm.internals import Engine
from tiering.vllm.naming import Naming


@pytest.fixture
def scripted():
    init_none_hash(sha256)
    engine = create_autospec(Engine, instance=True)
    engine.is_asleep, engine.adapts_encoder, engine.room_for_adapters = False, False, 1
    engine.checkpoints.return_value = Checkpoints([], [], are_repacked=False)
    engine.sum_weights.return_value = Sum("first")
    engine.sum_adapter.side_effect = lambda adapter: adapter.lora_name
    return engine


def add(naming, id, has_image=False, adapter=None):
    image = MultiModalFeatureSpec(None, "image", "its hash", PlaceholderRange(0, 4))
    request = Request(
        id,
        list(range(16)),
        SamplingParams(),
        None,
        mm_features=[image] * has_image,
        lora_request=adapter,
        block_hasher=get_request_block_hasher(16, sha256),
    )
    naming.adding(request)
    naming.stepping()
    request.num_computed_tokens = 0 if adapter else 16
    return request


def test_an_image_is_encoded_afresh_after_an_update_or_its_kv_is_not_kept(scripted):
    naming = Naming(scripted, None)
    running = add(naming, "running", has_image=True)
    scripted.sum_weights.return_value = Sum("second")
    naming.may_have_changed(by_update=True)
    meanwhile = add(naming, "meanwhile", has_image=True)
    add(naming, "text")
    assert naming.is_private("meanwhile") and not naming.is_private("text")
    scripted.forget_embeddings.assert_not_called()

    running.status = meanwhile.status = RequestStatus.FINISHED_STOPPED
    add(naming, "later", has_image=True)
    scripted.forget_embeddings.assert_called_once()
    assert not naming.is_private("later")


def test_weights_with_no_name_get_other_hashes_at_each_sign_of_change(scripted):
    scripted.sum_weights.return_value = Sum("first", "cannot read some")
    naming, hashes = Naming(scripted, None), set()
    for step in "abc":
        scripted.sum_weights.return_value = Sum(step, "cannot read some")
        naming.may_have_changed(by_update=False)
        hashes.add(add(naming, step).block_hashes[0])
    assert len(hashes) == 3


def test_an_update_that_failed_to_begin_stops_nothing(scripted):
    naming = Naming(scripted, None)
    before = add(naming, "before").block_hashes[0]
    scripted.is_in_update.return_value = False
    naming.starting_update()
    assert add(naming, "after").block_hashes == [before]


def test_an_adapter_is_read_only_when_it_pushes_none_out_and_the_engine_is_awake(scripted):
    naming = Naming(scripted, None)
    running = add(naming, "running", adapter=LoRARequest("a", 1, "gone"))
    running.num_computed_tokens = 16
    add(naming, "waiting", adapter=LoRARequest("b", 2, "gone"))
    running.status, scripted.is_asleep = RequestStatus.FINISHED_STOPPED, True
    naming.stepping()
    assert scripted.sum_adapter.call_count == 1

    scripted.is_asleep = False
    naming.stepping()
    assert scripted.sum_adapter.call_count == 2
    assert not naming.is_private("waiting")
