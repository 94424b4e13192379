"""A script runs as `python` would run it, on a machine with a GPU, and changes nothing."""

import json

import pytest
from scripts import problems, run

import shapecheck
from shapecheck import CannotCheckError


def test_it_gets_its_arguments_and_its_own_modules(tmp_path):
    (tmp_path / "widths.py").write_text("HIDDEN = 5\n")
    code = """
        from widths import HIDDEN
        if __name__ == "__main__":
            nn.Linear(int(sys.argv[2]), HIDDEN)(x)
        """
    assert run(tmp_path, code, args=["--width", "8"]).models[0].report.params == 45


@pytest.mark.parametrize(("device", "count"), [("cuda", 1), ("cpu", 0)])
def test_it_is_told_whether_there_is_a_gpu(tmp_path, device, count):
    code = f"""
        assert torch.cuda.device_count() == {count}
        device = "cuda" if torch.cuda.is_available() else "cpu"
        out = model.to(device)(x.to(device))
        assert out.device.type == next(model.parameters()).device.type == "{device}"
        """
    assert run(tmp_path, code, device=device).complete


def test_a_batch_left_on_the_cpu_is_an_error(tmp_path):
    assert [rule for rule, _ in problems(run(tmp_path, "model.cuda()\nstep()\n"))] == [
        "device-mismatch"
    ]


def test_no_weight_is_allocated(tmp_path):
    code = "nn.Linear(10**6, 10**6).cuda()(torch.zeros(1, 10**6).cuda())\n"
    assert run(tmp_path, code).memory.peak == pytest.approx(4e12, rel=1e-3)


def test_real_data_is_read(tmp_path):
    (tmp_path / "labels.json").write_text("[0, 1, 2, 3]")
    code = """
        labels = torch.tensor(json.load(open("labels.json")))
        F.cross_entropy(nn.Linear(8, 3)(x[:4]), labels).backward()
        """
    (found,) = run(tmp_path, code).problems
    assert found.severity == "error" and "3" in found.message


def test_what_it_saves_can_be_loaded_and_stays_off_the_disk(tmp_path):
    code = """
        step()
        os.makedirs("out")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "out/a.pt")
        saved = torch.load("out/a.pt", map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step()
        """
    assert run(tmp_path, code).complete
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_a_checkpoint_holds_no_weights(tmp_path):
    code = """
        model = nn.Sequential(nn.Linear(8, 2**20), nn.Linear(2**20, 1)).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        step(x.cuda(), y.cuda())
        parts = [model, model.state_dict(), optimizer.state_dict(), model[0].weight.grad]
        torch.save(parts + [model[0].weight.data, model(x.cuda()).expand(32, 2**20) * 2], "a.pt")
        assert os.path.getsize("a.pt") < 10**5
        """
    assert run(tmp_path, code).complete


def test_loggers_need_not_be_installed(tmp_path):
    code = """
        import mlflow, wandb
        from torch.utils.tensorboard import SummaryWriter
        wandb.init(project="p", config={"epochs": 3})
        writer = SummaryWriter()
        with mlflow.start_run():
            for epoch in range(wandb.config.epochs):
                wandb.log({"loss": step()})
                writer.add_scalar("loss", 1.0, epoch)
        """
    assert run(tmp_path, code).complete


ABSENT = """
    class Scans(Dataset):
        def __init__(self):
            self.names = os.listdir("/absent/scans")
        def __len__(self):
            return len(self.names)
    for inputs, targets in DataLoader(Scans(), 32):
        step(inputs, targets)
    """


def test_absent_data_is_refused_at_its_line(tmp_path):
    with pytest.raises(CannotCheckError, match=r"(?s)/absent/scans.*input=.*train\.py:18"):
        run(tmp_path, ABSENT)


def test_shapes_stand_in_for_absent_data(tmp_path):
    assert problems(run(tmp_path, ABSENT, inputs=["32,8", "32,1"])) == []
    assert run(tmp_path, ABSENT, inputs=["32,9", "32,1"]).problems[0].severity == "error"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("print('hello')", "without calling a model"),
        ("import argparse; p = argparse.ArgumentParser(); p.add_argument('a'); p.parse_args()",
         "arguments are required"),
        ("step(); import no_such_package", "no_such_package"),
        ("step(); input('go on?')", "prompt"),
        ("step(); os._exit(3)", "ended|exit"),
    ],
)  # fmt: skip
def test_what_was_not_followed_is_no_pass(tmp_path, code, reason):
    with pytest.raises(CannotCheckError, match=reason):
        run(tmp_path, code + "\n")


@pytest.mark.parametrize(("wrapper", "share"), [("DDP", 1), ("FSDP", 1 / 4)])
def test_a_distributed_script_is_one_rank(tmp_path, wrapper, share):
    code = f"""
        import torch.distributed as dist
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
        from torch.nn.parallel import DistributedDataParallel as DDP
        dist.init_process_group("nccl")
        assert dist.get_world_size() == int(os.environ["WORLD_SIZE"]) == 4
        model = {wrapper}(nn.Sequential(*(nn.Linear(8 * 512, 8 * 512) for _ in range(8))).cuda())
        optimizer = torch.optim.Adam(model.parameters())
        for i in range(3):
            optimizer.zero_grad()
            loss = model(torch.ones(2, 4096, device="cuda")).sum()
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss)
        dist.destroy_process_group()
        """
    report = run(tmp_path, code, devices=4)
    assert problems(report) == []
    assert report.memory.at_peak["optimizer"] == pytest.approx(share * 2**30, rel=0.01)


def test_a_module_and_a_notebook_run_too(tmp_path, monkeypatch):
    source = "import torch\ntorch.nn.Linear(3, 2)(torch.ones(1, 4))\n"
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "train.py").write_text(source)
    cells = [
        {"cell_type": "code", "source": text, "metadata": {}, "outputs": []}
        for text in ("%matplotlib inline\n!pip install x", source)
    ]
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": cells, "nbformat": 4}))
    monkeypatch.chdir(tmp_path)
    (in_module,), (in_cell,) = (shapecheck.run(x).problems for x in ("-m package.train", "a.ipynb"))
    assert (in_module.line, in_cell.cell) == (2, "cell 2, line 2")


@pytest.mark.parametrize(("device", "rules"), [("cpu", []), ("cuda", ["script-raises"])])
def test_only_a_batch_on_the_cpu_can_be_pinned(tmp_path, device, rules):
    code = f"""
    model.cuda()
    for x, y in DataLoader(TensorDataset(x.to("{device}"), y), 16, pin_memory=True):
        step(x.cuda(), y.cuda())
    """
    assert [found.rule for found in run(tmp_path, code).problems] == rules
