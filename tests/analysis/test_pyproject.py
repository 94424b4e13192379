import pytest

from shapecheck import CannotCheckError
from shapecheck.analysis import pyproject
from shapecheck.config.shapes import InputSpec

CLEAN = """\
[tool.shapecheck]
device = "cpu"
ignore = ["over-budget"]

[tool.shapecheck.models.net]
model = "model.py:Net"
input = ["32,3,32,32"]
max-params = "5M"
checkpoint = "weights.pt"
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **overrides):
        path = tmp_path / "pyproject.toml"
        path.write_bytes(text.encode(encoding))
        return pyproject.read_jobs(path, overrides)

    return read


def test_a_model_gets_the_shared_options_and_paths_from_the_file(read, tmp_path):
    [job] = read(CLEAN)
    assert (job.name, job.model, job.inputs) == (
        "net",
        "model.py:Net",
        [InputSpec((32, 3, 32, 32))],
    )
    assert (job.options.device, job.options.budgets) == ("cpu", {"params": 5_000_000})
    assert (job.root, job.options.checkpoint) == (tmp_path, tmp_path / "weights.pt")


def test_the_command_line_overrides_values_and_adds_to_ignore(read):
    [job] = read(CLEAN, max_params="1k", ignore=["checkpoint-mismatch"], device=None)
    assert (job.options.device, job.options.budgets) == ("cpu", {"params": 1000})
    assert job.options.ignore == {"over-budget", "checkpoint-mismatch"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[tool.shapecheck]", "\ufeff[tool.shapecheck]"),
        ("\n", "\r\n"),
        ("\n", "  # größe\n"),
        ("max-params", "max_params"),
        ('"5M"', "5_000_000"),
        ('"5M"', "5e6"),
        ('["32,3,32,32"]', '"32,3,32,32"'),
        ('["32,3,32,32"]', "[32, 3, 32, 32]"),
        ('["32,3,32,32"]', "[[32, 3, 32, 32]]"),
        ('["over-budget"]', '"over-budget"'),
    ],
)
def test_files_as_people_save_them(read, old, new):
    assert read(CLEAN.replace(old, new)) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("max-params", "max-parms", r"models\.net\]: .*did you mean `max-params`"),
        ("input =", "inputs =", "did you mean `input`"),
        ("model =", "modell =", "did you mean `model`"),
        ('model = "model.py:Net"', "", "it needs a string"),
        (".models.", ".model.", "did you mean `models`"),
        ("[tool.shapecheck.models.net]", "[[tool.shapecheck.models]]", "a table for each model"),
        ('"5M"', "5M", "not valid TOML.*line 8"),
        ('"5M"', '"5M"\nmax_params = 1', "given twice"),
        ('["32,3,32,32"]', "1.5", "not a shape"),
    ],
)
def test_mistakes_are_named(read, old, new, said):
    with pytest.raises(CannotCheckError, match=said):
        read(CLEAN.replace(old, new))


def test_utf_16_is_refused_with_the_remedy(read):
    with pytest.raises(CannotCheckError, match="save it as UTF-8"):
        read(CLEAN, "utf-16")


def test_the_search_passes_over_files_without_our_table(tmp_path):
    (tmp_path / "pyproject.toml").write_text(CLEAN)
    (tmp_path / "part").mkdir()
    (tmp_path / "part" / "pyproject.toml").write_text("[tool.ruff]")
    assert pyproject.find(tmp_path / "part") == tmp_path / "pyproject.toml"
