"""Does Llama-7B with LoRA fit in 80 GB? It needs transformers and peft, and downloads nothing.

shapecheck examples/llama_lora.py:llama -i input_ids=1,2048:int64 -i labels=1,2048:int64 --fit 80GB

With `"examples/llama_lora.py:llama(checkpointing=True)"`, activations are recomputed.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig


def llama(rank=16, checkpointing=False):
    config = LlamaConfig(
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=32,
        num_attention_heads=32,
        vocab_size=32000,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if checkpointing:
        model.gradient_checkpointing_enable()
    adapters = LoraConfig(r=rank, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return get_peft_model(model, adapters)
