"""Quantized weights, 8-bit optimizers, LoRA and flash attention, against the libraries' own."""

import pytest
import torch
from torch import nn

import shapecheck
from shapecheck.config.cards import find_card
from shapecheck.integrations import bitsandbytes, lora

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")
IDS = {"input_ids": "2,64:int64", "labels": "2,64:int64"}
QUANTIZED = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture
def bnb():
    pytest.importorskip("accelerate")
    if not lora.is_installed("bitsandbytes"):
        pytest.skip("needs bitsandbytes")
    bitsandbytes.import_offline()
    return pytest.importorskip("bitsandbytes")


def llama(width=128, **options):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=width, intermediate_size=4 * width, **sizes, **options
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama().save_pretrained(folder)
    return folder


def loaded(folder, arguments=""):
    """A MODEL that loads the folder."""
    (folder / "loading.py").write_text(
        "import torch\nfrom transformers import AutoModelForCausalLM, BitsAndBytesConfig\n"
        f"model = AutoModelForCausalLM.from_pretrained({str(folder)!r}, {arguments})\n"
    )
    return f"{folder / 'loading.py'}:model"


@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_weights_take_what_they_really_take(bnb, folder, tmp_path, kind):
    config = transformers.BitsAndBytesConfig(**QUANTIZED[kind])
    real = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    real.save_pretrained(tmp_path)
    dense = shapecheck.check(loaded(folder), kwargs=IDS)
    stored = sum(tensor.nbytes for tensor in real.state_dict().values())
    on_load = loaded(folder, f"quantization_config=BitsAndBytesConfig(**{QUANTIZED[kind]})")
    for model in (on_load, loaded(tmp_path), real):
        report = shapecheck.check(model, kwargs=IDS)
        assert report.memory.parameters + report.memory.buffers == pytest.approx(stored, rel=0.01)
        assert (report.params, report.macs) == (dense.params, dense.macs)


def test_a_script_shows_the_scales_as_buffers(bnb, folder):
    model = loaded(folder, "quantization_config=BitsAndBytesConfig(load_in_4bit=True)")
    buffers = shapecheck.check(model, kwargs=IDS).memory.buffers
    with (folder / "loading.py").open("a") as script:
        script.write("model(torch.ones(2, 64, dtype=torch.int64, device=model.device))\n")
    at_peak = shapecheck.run(folder / "loading.py").memory.at_peak
    assert at_peak["buffers"] >= buffers


def test_8_bit_adam_keeps_what_it_really_keeps(bnb):
    model = nn.Sequential(nn.Linear(100, 300), nn.Tanh(), nn.Linear(300, 10))
    optimizer = bnb.optim.AdamW8bit(model.parameters())
    unstepped = shapecheck.check(model, (2, 100), optimizer=optimizer).memory.optimizer
    model(torch.randn(2, 100)).sum().backward()
    optimizer.step()
    states = (state.items() for state in optimizer.state.values())
    kept = sum(x.nbytes for state in states for key, x in state if key[:-1] in ("state", "absmax"))
    assert shapecheck.check(model, (2, 100), optimizer="adamw-8bit").memory.optimizer == kept
    assert unstepped == pytest.approx(kept, abs=2048)  # two tables of 256 floats, which all share


def test_flash_attention_needs_no_package_and_keeps_no_scores(folder):
    long = {"input_ids": "1,2048:int64", "labels": "1,2048:int64"}
    flash, sdpa, eager = (
        shapecheck.check(loaded(folder, f"attn_implementation={name!r}"), kwargs=long, mode="train")
        for name in ("flash_attention_2", "sdpa", "eager")
    )
    assert flash.macs == eager.macs
    assert flash.memory.activations <= sdpa.memory.activations < eager.memory.activations / 4


@pytest.mark.parametrize(
    ("dtype", "gpu", "message"), [("float32", "h100", "float16"), ("float16", "t4", "Ampere")]
)
def test_flash_attention_refuses_what_it_really_refuses(folder, dtype, gpu, message):
    model = loaded(folder, f"attn_implementation='flash_attention_2', dtype=torch.{dtype}")
    [finding] = shapecheck.analyze(model, kwargs=IDS, gpu=gpu).problems
    assert message in finding.message


@pytest.mark.parametrize(("gib", "change"), [(3, "- LoRA:"), (1.7, "- 4-bit weights + LoRA:")])
def test_a_model_too_large_to_train_is_offered_adapters(bnb, gib, change):
    pytest.importorskip("peft")
    with torch.device("meta"):
        model = llama(4096)
    card = find_card("l4")._replace(memory=int(gib * 2**30))
    [finding] = shapecheck.analyze(model, kwargs=IDS, gpu=card).problems
    assert change in finding.help
    assert all(weight.requires_grad for weight in model.parameters())
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear
