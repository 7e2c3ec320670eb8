"""Models and tokenizers by name: from the Hugging Face hub, from a folder, or built in."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from kvpeer.console import BadInput, Failure, cause, how_to_install
from kvpeer.files.promptfile import Request

BUILTIN = "builtin"


def tokenize(model_name: str, request: Request) -> list[int]:
    """The tokens that a server would make of the request."""
    if isinstance(request.prompt, list):
        return request.prompt
    if model_name == BUILTIN:
        if request.prompt is None:
            raise BadInput(f"the {BUILTIN} model has no chat template, so give it text")
        return list(request.prompt.encode())
    with _loading(model_name):
        from transformers import AutoTokenizer

        tokenizer: Any = AutoTokenizer.from_pretrained(model_name, trust_remote_code=False)
    is_text = request.prompt is not None
    text = request.prompt if is_text else _apply_template(model_name, tokenizer, request)
    special = is_text if request.add_special_tokens is None else request.add_special_tokens
    return list(tokenizer.encode(text, add_special_tokens=special))


def _apply_template(model_name: str, tokenizer: Any, request: Request) -> Any:
    options = {
        "tools": request.tools,
        "documents": request.documents,
        "chat_template": request.chat_template,
        "add_generation_prompt": request.add_generation_prompt,
        "continue_final_message": request.continue_final_message,
        **(request.chat_template_kwargs or {}),
        "tokenize": False,
    }
    try:
        return tokenizer.apply_chat_template(request.messages, **options)
    except Exception as error:  # A template is a program, and raises what it likes.
        raise BadInput(f"cannot apply the chat template of {model_name}: {cause(error)}") from None


def load_model(name: str, dtype: str) -> Any:
    """The model, on a GPU if there is one."""
    with _loading(name):
        import torch
        from transformers import AutoModelForCausalLM

        if name == BUILTIN:
            model = _build_small_model("float32" if dtype == "auto" else dtype)
        else:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def check_prompt(model: Any, source: object, token_ids: list[int], new_tokens: int = 0) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and (needed := len(token_ids) + new_tokens) > limit:
        raise BadInput(f"{source}: needs {needed} tokens, but the model's limit is {limit}")
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if vocabulary and (largest := max(token_ids, default=0)) >= vocabulary:
        raise BadInput(f"{source}: has token id {largest}, but the model's end at {vocabulary - 1}")


def _build_small_model(dtype: str) -> Any:
    """A Llama that reads bytes. It is untrained, but its output depends on all of its KV."""
    import numpy as np
    import torch
    import transformers

    auto: Any = transformers
    config = auto.LlamaConfig(
        name_or_path=BUILTIN,
        vocab_size=256,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = auto.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    # Unlike torch's generators, this one gives the same weights on every machine and version.
    random = np.random.RandomState(0)
    for weights in model.parameters():
        if weights.ndim == 2:
            weights.data.copy_(torch.from_numpy(random.uniform(-0.25, 0.25, weights.shape)))
    return model


@contextmanager
def _loading(name: str) -> Iterator[None]:
    if not (find_spec("transformers") and find_spec("torch")):
        raise Failure(f"running a model needs more packages: {how_to_install('transformers')}")
    from transformers.utils import logging

    quiet: Any = logging
    quiet.set_verbosity_error()
    quiet.disable_progress_bar()
    try:
        yield
    except Exception as error:  # The hub, its HTTP client and each file format raise their own.
        raise Failure(
            f"cannot download or load the model {name!r} ({cause(error)}); "
            f"--model {BUILTIN} runs a small built-in model"
        ) from None
