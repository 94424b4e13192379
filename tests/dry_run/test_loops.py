"""Shortened loops leave the state that whole ones would, and reach what they would reach."""

import random

import pytest
from scripts import problems, run

from shapecheck import CannotCheckError


def test_counters_and_lists_end_as_in_a_whole_run(tmp_path):
    """Plain Python gives the expected values; the script asserts that it has them."""
    draw, programs = random.Random(0), []
    for number in range(5):
        epochs, batches = draw.randint(20, 60), draw.randint(50, 700)
        every, seldom = draw.choice([2, 3, 7, 10]), draw.choice([97, 250, 1000])
        program = f"""
def train{number}(work):
    steps = updates = 0
    log, state = [], {{"seen": 0}}
    for epoch in range({draw.randint(0, 3)}, {epochs}):
        for i, size in enumerate([4] * {batches} + [3]):
            work()
            steps += 1
            state["seen"] += size
            if (i + 1) % {every} == 0:
                updates += 1
            if i % {seldom} == 0:
                log.append(steps)
    return steps, updates, state["seen"], len(log)
"""
        names = {}
        exec(program, names)
        expected = names[f"train{number}"](lambda: None)
        check = f"result = train{number}(lambda: model(x))\nassert result == {expected}, result\n"
        programs.append(program + check)
    report = run(tmp_path, "".join(programs))
    assert report.complete and len(report.shortened) == 10


@pytest.mark.parametrize(
    ("loop", "when"),
    [
        ("for i in range(10**9):\n    step()\n    if i % 5000 == 4999: FAIL", (None, 5000)),
        ("for i in range(10**6):\n    step()\n    if i in (70_000, 90_000): FAIL", (None, 70_001)),
        (
            "for i in range(10**6):\n    step()\n    if i % 100 == 0 and i > 2500: FAIL",
            (None, 2601),
        ),
        (
            "i = 0\nwhile i < 10**7:\n    step(); i += 1\n    if not i % 30_000: FAIL",
            (None, 30_000),
        ),
        (
            "for e in range(90):\n    for i in range(999):\n        step()\n    if e == 30: FAIL",
            (31, None),
        ),
        (
            "n = 0\nfor e in range(90):\n    for i in range(1000):\n        step(); n += 1\n"
            "        if n % 12_345 == 0: FAIL",
            (13, 345),
        ),
        (
            "class Agent:\n    memory = None\n    def learn(self):\n"
            "        if len(self.memory) < 50_000: return\n        FAIL\n"
            "agent = Agent(); agent.memory = []\n"
            "for i in range(10**6):\n    step(); agent.memory.append(i); agent.learn()",
            (None, 50_000),
        ),
    ],
)
def test_a_late_branch_is_reached_at_its_own_turn(tmp_path, loop, when):
    (found,) = run(tmp_path, loop.replace("FAIL", "json.dumps(x)") + "\n").problems
    assert (found.rule, (found.epoch, found.step)) == ("script-raises", when)


@pytest.mark.parametrize(
    "batches",
    ["loader", "(b for b in loader)", "each(loader)", "(b for _, b in zip(range(10**6), loader))"],
)
def test_the_last_partial_batch_is_reached(tmp_path, batches):
    report = run(
        tmp_path,
        f"""
        loader = DataLoader(TensorDataset(torch.randn(60_001, 8), torch.randn(60_001, 1)), 10)
        def each(loader):
            for batch in loader:
                yield batch
        for epoch in range(100):
            for i, (inputs, targets) in enumerate({batches}):
                step(inputs.view(10, 8), targets)
        """,
    )
    assert [(f.severity, f.epoch, f.step) for f in report.problems] == [("error", 1, 6001)]


def test_a_loop_that_draws_its_own_batches_runs_out_of_them(tmp_path):
    report = run(
        tmp_path,
        """
        batches = iter(DataLoader(TensorDataset(torch.randn(40_000, 8), torch.randn(40_000, 1)), 8))
        for i in range(6000):
            step(*next(batches))
        """,
    )
    assert [(f.rule, f.step) for f in report.problems] == [("script-raises", 5001)]


def test_what_is_collected_has_its_whole_length(tmp_path):
    report = run(
        tmp_path,
        """
        data, labels = torch.randn(30_003, 8), np.zeros(30_003)
        model.eval()
        with torch.no_grad():
            listed = torch.cat([model(part) for part in DataLoader(data, 10)])
            joined, numbers, count = torch.empty(0, 1), [], 0
            for part in data.split(10):
                joined = torch.cat([joined, model(part)])
                numbers.extend(model(part).flatten().tolist())
        print(listed[:, 0].numpy() - labels, joined[:, 0].numpy() - labels, numbers - labels)
        """,
    )
    assert report.complete and len(report.shortened) == 2


def test_a_ring_buffer_wraps_round(tmp_path):
    report = run(
        tmp_path,
        """
        class Ring:
            def __init__(self):
                self.rows, self.at, self.size = np.zeros(1000), 0, 0
            def add(self):
                self.rows[self.at] = 1
                self.at = (self.at + 1) % len(self.rows)
                self.size = min(self.size + 1, len(self.rows))
        ring = Ring()
        for i in range(123_456):
            step(); ring.add()
        assert (ring.at, ring.size) == (456, 1000)
        """,
    )
    assert report.complete and report.shortened


@pytest.mark.parametrize(
    "code",
    [
        "seen = set()\nfor i in range(10**6):\n    step(); seen.add(i)\nassert len(seen) == 10**6",
        "loss = {}\nfor i in range(10**6):\n    loss[i] = step()\nprint(loss[500_000])",
        "for i in range(10**6):\n    step(); open(f'{i}.txt', 'w').close()\nopen('5000.txt')",
    ],
)
def test_a_failure_that_a_skip_may_have_caused_is_no_finding(tmp_path, code):
    with pytest.raises(CannotCheckError, match=r"train\.py"):
        run(tmp_path, code + "\n")


def test_a_failure_that_a_skip_caused_goes_away_in_a_longer_run(tmp_path):
    code = "loss = {}\nfor i in range(400):\n    loss[i] = step()\nprint(loss[200])\n"
    report = run(tmp_path, code, budget=10_000)
    assert report.complete and not report.shortened


def test_a_branch_that_cannot_be_predicted_is_listed(tmp_path):
    report = run(
        tmp_path,
        """
        for i in range(10**6):
            step()
            if i * i % 1_000_003 == 77:
                torch.save(model, "m.pt")
        """,
    )
    source = (tmp_path / "train.py").read_text().splitlines()
    assert [source[line - 1].strip() for _, line in report.not_reached] == [
        'torch.save(model, "m.pt")'
    ]


def test_a_branch_that_was_foretold_wrongly_is_listed(tmp_path):
    code = "for i in range(10**6):\n    step()\n    if i // 1000 == 77: torch.save(model, 'm')\n"
    assert len(run(tmp_path, code).not_reached) == 1


@pytest.mark.parametrize(
    ("table", "index", "when"),
    [("[0.1] * 50", "epoch", (51, 1)), ("np.zeros(40_123)", "count", (41, 124))],
)
def test_a_counter_runs_off_the_end_of_a_table(tmp_path, table, index, when):
    code = f"""
        table, count = {table}, 0
        for epoch in range(60):
            for i in range(1000):
                table[{index}] = step()
                count += 1
        """
    (found,) = run(tmp_path, code).problems
    assert (found.rule, (found.epoch, found.step)) == ("script-raises", when)


def test_a_failure_in_preparing_a_batch_is_not_put_down_to_the_loss(tmp_path):
    code = "step()\nstep(torch.randn(96, 8).cuda().view(32, 8))\n"
    assert [found.rule for found in run(tmp_path, code).problems] == ["bad-reshape"]


def test_a_loop_with_no_end_is_left(tmp_path):
    report = run(tmp_path, "while True:\n    step()\n")
    assert not problems(report) and report.shortened[0].is_cut_off


def test_the_work_does_not_grow_with_the_epochs(tmp_path):
    code = "for e in range(int(sys.argv[1])):\n    for i in range(5000):\n        step()\n"
    few, many = (run(tmp_path, code, args=[epochs]).shortened for epochs in ("20", "2000000"))
    assert [loop.turns_run for loop in few] == [loop.turns_run for loop in many]
    assert many[0].turns_run + many[0].turns_skipped == 2_000_000


def test_memory_that_each_turn_keeps_counts_for_skipped_ones(tmp_path):
    report = run(
        tmp_path,
        """
        from collections import deque
        model.cuda().eval()
        kept, latest = [], deque(maxlen=100)
        with torch.no_grad():
            for i in range(10_000):
                kept.append(model(x.cuda()).expand(32, 2**15).clone())
            for i in range(10_000):
                latest.append(model(x.cuda()).expand(32, 2**15).clone())
        """,
    )
    assert report.memory.peak == pytest.approx(10_100 * 2**22, rel=0.005)


def test_the_whole_time_counts_skipped_turns(tmp_path):
    code = """
        model.cuda()
        for e in range(int(sys.argv[1])):
            for i in range(3000):
                step(x.cuda(), y.cuda())
        """
    short, long = (run(tmp_path, code, args=[n], gpu="h100").time for n in ("10", "1000"))
    assert long.total_s == pytest.approx(100 * short.total_s, rel=0.01)
    assert short.total_s == pytest.approx(30_000 * short.step_ms / 1000, rel=0.1)
