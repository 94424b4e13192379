"""Habits of well-known training scripts, none of which is a mistake."""

import sys

import pytest
import torch
from scripts import problems, run

from shapecheck import CannotCheckError

BATCH = ["32,8", "32,1"]

HABITS = {
    "anomaly detection": """
        torch.autograd.set_detect_anomaly(True)
        step()
        """,
    "an episode that ends on a flag": """
        for episode in range(3):
            rewards = []
            for t in range(10_000):
                rewards.append(model(x).sum().item())
                done = len(str(rewards[:9]).split()) // 9
                if done:
                    break
            assert len(rewards) == 9
        """,
    "an attack within each step": """
        for turn in range(4):
            noise = torch.zeros_like(x, requires_grad=True)
            for _ in range(3):
                F.mse_loss(model(x + noise), y).backward()
                noise.data = noise + noise.grad.sign()
                noise.grad.zero_()
            step(x + noise.detach())
        """,
    "a module that is called for what it counts": """
        class Count(nn.Module):
            def forward(self, scores):
                self.latest = scores.sum()
                return scores.relu()
        class Scored(nn.Sequential):
            def forward(self, x):
                scores = self[0](x)
                self[1](scores.detach())
                return scores
        model = Scored(model, Count())
        step()
        """,
    "sampling until a token comes": """
        step()
        weights = torch.randn(9, requires_grad=True)
        while torch.multinomial(weights.softmax(0), 1).item() != 9:
            pass
        """,
    "a prefetcher's stream": """
        x.cuda().record_stream(torch.cuda.current_stream())
        step()
        """,
    "an export to ONNX": """
        step()
        torch.onnx.export(model, x, "model.onnx", input_names=["x"])
        os.path.getsize("model.onnx")
        """,
    "a cross-entropy that falls": """
        model = nn.Linear(8, 4000)
        optimizer, losses = torch.optim.Adam(model.parameters()), []
        for turn in range(3):
            optimizer.zero_grad(set_to_none=False)
            loss = F.cross_entropy(model(x), torch.arange(32))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[0] > losses[2] > 0
        """,
    "a ring buffer": """
        slots, at = np.zeros(1000), 0
        for turn in range(50_500):
            slots[at] = step()
            at += 1
            if at == len(slots):
                at = 0
        assert at == 500
        """,
    "a loss between two unknown tensors as a divisor": """
        model.eval()
        1 / F.mse_loss(model(x), model(x + 1)).item()
        """,
    "probabilities for a whole test set": """
        with torch.no_grad():
            scores = nn.Linear(8, 10)(torch.randn(5000, 8))
        probabilities = torch.cat([torch.tensor([]), scores.softmax(1).cpu()]).numpy()
        np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
        assert len(set(scores.numpy().sum(1).round(2))) > 1
        """,
    "a best checkpoint that the first evaluation does not write": """
        best = 1e9
        for turn in range(3):
            step()
            if float(turn) + model(x).mean().item() < best:
                best = -1e9
                if turn > 0:
                    torch.save(model.state_dict(), "best.pt")
        torch.load("best.pt")
        """,
}


@pytest.mark.slow
@pytest.mark.parametrize("habit", HABITS)
def test_it_is_followed(tmp_path, habit):
    report = run(tmp_path, HABITS[habit])
    assert report.complete and problems(report) == []
    assert not any("a check on guessed values" in line for line in report.assumptions)


def test_a_loop_of_known_length_may_read_any_number_of_values(tmp_path, monkeypatch):
    monkeypatch.setattr("shapecheck.trace.state.MAX_GUESSES_AT_ONE_LINE", 10)
    assert run(tmp_path, "for row in model(x):\n    row.item()").complete


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, child processes are refused")
def test_it_has_a_terminal_to_measure(tmp_path):
    code = """
        assert os.get_terminal_size() == (80, 24)
        import fcntl, termios
        assert fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8))[:4] == bytes([24, 0, 80, 0])
        step()
        """
    assert run(tmp_path, code).complete


def test_a_failure_after_a_confined_program_is_no_finding(tmp_path):
    with pytest.raises(CannotCheckError, match="exit 3"):
        run(tmp_path, "count = int(os.popen('exit 3').read())")


def test_clipping_is_counted_and_the_peak_names_its_model(tmp_path):
    code = """
        critic = nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 1)).cuda()
        critic(torch.zeros(9000, 8).cuda()).sum().backward()
        nn.utils.clip_grad_norm_(critic.parameters(), 1, foreach=True)
        """
    report = run(tmp_path, code)
    assert report.memory.peak_layer == "critic.1" and not report.uncounted_ops


def test_a_short_last_chunk_is_not_taken_for_the_batch(tmp_path):
    code = """
        rnn = nn.LSTM(8, 8)
        for chunk in torch.randn(49, 20, 8).split(35):
            rnn(chunk)[0].sum().backward()
            rnn.zero_grad()
        """
    assert "batch-mixing" not in [found.rule for found in run(tmp_path, code).findings]


def test_what_is_read_from_absent_data_can_be_logged(tmp_path):
    code = """
        import argparse
        sets = {name: np.load(f"{name}.npy") for name in ("train", "val")}
        loaders = {name: DataLoader(sets[name], 32) for name in ("train", "val")}
        args, history = argparse.Namespace(), {"loss": []}
        args.size = history["size"] = len(sets["train"])
        for epoch in range(2):
            total = sum(step(*batch) for batch in loaders["train"])
            history["loss"].append(total / len(sets["train"]))
            if total / args.size < history["size"]:
                print(f"{total / args.size:.3f}", sets["val"].classes[0])
        history["loss"][1]
        """
    report = run(tmp_path, code, inputs=BATCH)
    assert report.complete and problems(report) == []


def test_a_loader_may_read_its_data_in_its_own_arguments(tmp_path):
    code = """
        loader = DataLoader(np.load("x.npy"), 32, sampler=range(len(np.load("x.npy"))))
        loader.sampler.set_epoch(0)
        print(loader.dataset.classes)
        for batch in loader:
            step(*batch)
        """
    assert run(tmp_path, code, inputs=BATCH).complete


def test_a_list_that_a_skip_leaves_short_is_no_finding(tmp_path):
    code = """
        returns = []
        for turn in range(100_000):
            step()
            if np.random.binomial(1, 0.1):
                returns.append(1.0)
        torch.tensor(returns).unfold(0, 1000, 1)
        """
    with pytest.raises(CannotCheckError, match="had been skipped"):
        run(tmp_path, code, budget=100)


def test_training_in_a_worker_process_is_checked(tmp_path):
    code = """
        worker = torch.multiprocessing.Process(target=lambda net: net(y), args=(model,))
        worker.start()
        worker.join()
        model(x)
        """
    assert [rule for rule, _ in problems(run(tmp_path, code))] == ["wrong-in-features"]


def test_a_model_is_not_built_from_absent_data(tmp_path):
    code = """
        table = np.load("table.npy")
        model = nn.Linear(table.shape[1], 1)
        for batch in DataLoader(table, 32):
            step(*batch)
        """
    with pytest.raises(CannotCheckError, match="more of the data"):
        run(tmp_path, code, inputs=BATCH)


ABSENT = {
    "assert": "assert os.path.isdir('scans'), 'get the scans first'",
    "helper": "if not is_there('scans'): raise RuntimeError('not found')",
    "native reader": "raise RuntimeError(f'[Errno 2] {os.strerror(2)}: scans')",
    "OpenCV": "import cv2; size = cv2.imread('scans/1.png').shape",
}


@pytest.mark.slow
@pytest.mark.parametrize("way", ABSENT)
def test_data_may_be_missed_in_other_words(tmp_path, way):
    if way == "OpenCV":
        pytest.importorskip("cv2")
    code = f"""
        def is_there(path):
            return os.path.exists(path)
        class Scans(Dataset):
            def __init__(self):
                {ABSENT[way]}
                self.names = os.listdir("scans")
            def __len__(self):
                return len(self.names)
        for batch in DataLoader(Scans(), 32):
            step(*batch)
        """
    with pytest.raises(CannotCheckError, match="stands in for it"):
        run(tmp_path, code)
    assert run(tmp_path, code, inputs=BATCH).complete


def test_a_notebooks_progress_bar_needs_no_widgets(tmp_path):
    pytest.importorskip("tqdm")
    code = "from tqdm.notebook import tqdm\nfor turn in tqdm(range(3)):\n    step()"
    assert run(tmp_path, code).complete


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("x.pin_memory().cuda().tensor_split(torch.tensor([2]))", None),
        ("x.cuda().pin_memory()", "pinned"),
        ("x.cuda().tensor_split(torch.tensor([2]).cuda())", "on the CPU"),
    ],
)
def test_some_operands_must_be_on_the_cpu(tmp_path, call, error):
    found = run(tmp_path, f"model(x)\n{call}").problems
    assert [error in each.message for each in found] == [True] * bool(error)


@pytest.mark.parametrize(("length", "found"), [(4, []), (4 * 5, ["scheduler-misuse"])])
def test_folds_are_not_taken_for_epochs(tmp_path, length, found):
    code = f"""
        for fold in range(2):
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, {length})
            for epoch in range(4):
                for batch in range(5):
                    step()
                scheduler.step()
        """
    assert [rule for rule, _ in problems(run(tmp_path, code))] == found


def test_a_checkpoint_on_disk_loads_onto_the_gpu(tmp_path, monkeypatch):
    layer = torch.nn.Linear(8, 1)
    torch.save({"weights": layer.state_dict(), "ids": [torch.arange(3)]}, tmp_path / "cpu.pt")
    with monkeypatch.context() as patch:
        patch.setattr("torch.serialization.location_tag", lambda storage: "cuda:0")
        torch.save(layer, tmp_path / "gpu.pt")
    code = """
        saved = torch.load("cpu.pt", map_location=torch.device("cuda"))
        assert saved["ids"][0].is_cuda and saved["ids"][0].tolist() == [0, 1, 2]
        assert not torch.load("cpu.pt")["ids"][0].is_cuda
        layer = torch.load("gpu.pt", weights_only=False)
        layer.load_state_dict(saved["weights"])
        layer(x.cuda())
        """
    report = run(tmp_path, code)
    assert report.complete and problems(report) == []


def test_a_sampler_that_draws_for_every_sample_keeps_its_batch_size(tmp_path):
    code = """
    class Poisson(torch.utils.data.Sampler):
        def __len__(self):
            return 400
        def __iter__(self):
            for _ in range(400):
                yield (torch.rand(60_000) < 0.001).nonzero().flatten().tolist()
    samples = TensorDataset(torch.zeros(60_000, 8), torch.zeros(60_000, 1))
    for x, y in DataLoader(samples, batch_sampler=Poisson()):
        step(x, y)
    """
    report = run(tmp_path, code)
    assert not report.problems
    assert report.models[0].report.inputs[0].shape[0] < 120
