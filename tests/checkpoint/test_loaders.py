"""Checkpoints that have a loader of their own get that loader's verdict."""

import collections

import pytest
import torch
from torch import nn

import shapecheck
from shapecheck import CannotCheckError
from shapecheck.rules.errors.checkpoint_mismatch import mismatches

pytestmark = pytest.mark.filterwarnings("ignore")


def net(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width))


def severities(model, path):
    return [finding.severity for finding in mismatches(model, path)]


def test_a_file_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(collections.defaultdict(list, net().state_dict()), tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert severities(net(), tmp_path / "w.pt") == []


def test_weights_saved_from_the_meta_device(tmp_path):
    torch.save(net().to("meta").state_dict(), tmp_path / "w.pt")
    [finding] = mismatches(net(), tmp_path / "w.pt")
    assert "holds no data for `0.weight`" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize("given", ["", ".metadata", "__0_0.distcp"])
def test_a_distributed_folder(tmp_path, given):
    import torch.distributed.checkpoint as dcp

    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    state = {"app": {"model": model.state_dict(), "optim": optimizer.state_dict()}, "step": 3}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    path = tmp_path / given
    assert severities(net(), path) == []
    assert severities(net()[:1], path) == ["note"]
    assert severities(net().append(nn.Linear(8, 1)), path) == ["error"]
    assert "a width changed from 8 to 16" in mismatches(net(16), path)[0].help
    (tmp_path / "__0_0.distcp").write_bytes(b"cut")
    with pytest.raises(CannotCheckError, match="missing or truncated"):
        mismatches(net(), path)


@pytest.mark.slow
def test_a_lightning_file(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self, width=8):
            super().__init__()
            self.net = net(width)

    class Renamed(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = net()

        def on_load_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"]
            checkpoint["state_dict"] = {k.replace("net.", "body."): v for k, v in state.items()}

    path = tmp_path / "last.ckpt"
    torch.save({"pytorch-lightning_version": "2.6.0", "state_dict": Lit().state_dict()}, path)
    Renamed.load_from_checkpoint(path)
    assert severities(Lit(), path) == severities(Renamed(), path) == []
    assert severities(Lit(16), path) == ["error"]
    assert "under its `state_dict` key" in mismatches(net(), path)[0].message
    grown = Lit()
    grown.head = nn.Linear(8, 1)
    assert severities(grown, path) == ["error"]
    grown.strict_loading = False
    assert severities(grown, path) == ["note"]


@pytest.fixture
def decoder():
    transformers = pytest.importorskip("transformers")

    def decoder(family="Llama", task="ForCausalLM", **changes):
        sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = getattr(transformers, f"{family}Config")(
            **sizes | changes, tie_word_embeddings=True
        )
        return getattr(transformers, family + task)(config)

    return decoder


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "8KB", "variant": "fp16"}])
def test_a_save_pretrained_folder(tmp_path, decoder, family, saving):
    decoder(family).save_pretrained(tmp_path, **saving)
    models = [
        (decoder(family), []),
        (decoder(family, "Model"), []),
        (decoder(family, "ForSequenceClassification"), ["note"]),
        (decoder(family, num_hidden_layers=1), ["note"]),
        (decoder(family, num_hidden_layers=3), ["error"]),
        (decoder(family, intermediate_size=48), ["error"]),
    ]
    random_state = torch.get_rng_state()
    assert [severities(model, tmp_path) for model, _ in models] == [said for _, said in models]
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.slow
def test_an_adapter_folder(tmp_path, decoder):
    peft = pytest.importorskip("peft")

    def adapted(rank, *targets):
        return peft.get_peft_model(decoder(), peft.LoraConfig(r=rank, target_modules=list(targets)))

    adapted(4, "q_proj").save_pretrained(tmp_path)
    assert severities(adapted(4, "q_proj"), tmp_path) == []
    assert severities(adapted(8, "q_proj"), tmp_path) == ["error"]
    assert severities(adapted(4, "q_proj", "v_proj"), tmp_path) == ["error"]


def test_a_folder_of_several_variants_asks_for_one(tmp_path):
    for variant in ("fp16", "ema"):
        torch.save(net().state_dict(), tmp_path / f"pytorch_model.{variant}.bin")
    with pytest.raises(CannotCheckError, match=r"name one of pytorch_model\.ema\.bin, "):
        mismatches(net(), tmp_path)
    torch.save(net().state_dict(), tmp_path / "pytorch_model.bin")
    assert severities(net(), tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "loads"), [(2, True), (3, False)])
def test_a_model_that_is_loaded_from_the_same_folder(tmp_path, decoder, layers, loads):
    decoder("Mixtral").save_pretrained(tmp_path)
    call = f"from_pretrained({str(tmp_path)!r}, num_hidden_layers={layers})"
    report = shapecheck.analyze(
        f"transformers:MixtralForCausalLM.{call}", "1,4", checkpoint=tmp_path
    )
    assert report.checkpoint.loads == loads
