"""`from_pretrained` gives the model that it really gives, without its weights."""

import json

import pytest
import torch
from torch import nn

from shapecheck import load
from shapecheck.errors import CannotCheckError

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES["num_attention_heads"] = 2


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name, tied in (("llama", False), ("tied", True), ("no_dtype", False)):
        config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=tied)
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / name)
    file = folder / "no_dtype" / "config.json"
    file.write_text(
        json.dumps({k: v for k, v in json.loads(file.read_text()).items() if "dtype" not in k})
    )
    config = transformers.T5Config(vocab_size=32, d_model=8, d_ff=16, d_kv=4, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder / "t5")
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(folder / "bert")
    return folder


def facts(model):
    weights = [(n, w.shape, w.dtype, w.requires_grad) for n, w in model.named_parameters()]
    return type(model), weights, [module.training for module in model.modules()]


def assert_as_real(make):
    model = load.build(make, "cpu")
    assert all(weight.is_meta for weight in model.parameters())
    assert facts(model) == facts(make())


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("AutoModelForCausalLM", "llama", {}),
        ("AutoModelForCausalLM", "tied", {"dtype": "float32"}),
        ("AutoModelForCausalLM", "no_dtype", {"dtype": "auto"}),
        ("T5ForConditionalGeneration", "t5", {"dtype": torch.float16}),
        ("AutoModelForSequenceClassification", "bert", {"num_labels": 5}),
        ("BertModel", "bert", {"add_pooling_layer": False}),
    ],
)
def test_transformers(saved, kind, name, options):
    assert_as_real(lambda: getattr(transformers, kind).from_pretrained(saved / name, **options))


def test_a_configuration_is_enough(tmp_path):
    transformers.BertConfig(**SIZES, dtype="bfloat16").save_pretrained(tmp_path)
    options = {"device_map": "auto", "dtype": "auto"}
    model = load.build(lambda: transformers.BertModel.from_pretrained(tmp_path, **options))
    assert model.dtype == torch.bfloat16
    with pytest.raises(OSError, match="no file named"):
        transformers.BertModel.from_pretrained(tmp_path)


def test_what_is_saved_can_be_loaded(saved, tmp_path):
    def make():
        model = transformers.LlamaForCausalLM.from_pretrained(saved / "tied", dtype=torch.float16)
        model.save_pretrained(tmp_path / "out")
        return transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out", dtype="auto")

    assert load.build(make).dtype == torch.float16


def test_peft(saved, tmp_path):
    peft = pytest.importorskip("peft")

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(str(saved / "llama"))

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    peft.get_peft_model(base(), config).save_pretrained(tmp_path)
    assert_as_real(lambda: peft.PeftModel.from_pretrained(base(), tmp_path, is_trainable=True))
    assert_as_real(lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("options", [{}, {"torch_dtype": torch.float16}])
def test_diffusers(tmp_path, options):
    kind = pytest.importorskip("diffusers").UNet2DModel
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    kind(block_out_channels=[32], layers_per_block=1, **blocks).save_pretrained(tmp_path)
    assert_as_real(lambda: kind.from_pretrained(tmp_path, **options))


def test_accelerate():
    accelerate = pytest.importorskip("accelerate")

    def make():
        with accelerate.init_empty_weights():
            model = nn.Linear(4, 2)
        model = accelerate.load_checkpoint_and_dispatch(model, "absent", device_map="auto")
        return model if model.weight.is_cuda else None

    assert load.build(make).weight.shape == (2, 4)


def test_a_method_that_quantizes_while_loading_is_refused(saved):
    def make():
        method = transformers.FineGrainedFP8Config(weight_block_size=(4, 4))
        return transformers.AutoModel.from_pretrained(saved / "llama", quantization_config=method)

    with pytest.raises(CannotCheckError, match="FineGrainedFP8Config"):
        load.build(make)
