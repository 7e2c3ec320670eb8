import json

import torch
from safetensors.torch import save_file

RANK = 8


def write_adapter(folder, model, seed):
    """A LoRA adapter, as PEFT saves one, that changes a Llama's first layers."""
    config, random = json.loads((model / "config.json").read_text()), torch.manual_seed(seed)
    width = config["hidden_size"]
    values = width // config["num_attention_heads"] * config["num_key_value_heads"]
    targets = {"q_proj": width, "v_proj": values}  # SGLang ignores the second without the first.
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}.lora_{part}.weight": (
            torch.randn(shape, generator=random) / 4
        )
        for layer in range(4)
        for name, size in targets.items()
        for part, shape in (("A", (RANK, width)), ("B", (size, RANK)))
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": [*targets]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
