"""Gin files and bindings: what they give, how mistakes are reported, and their reference page."""

import re

import pytest

import trainer
from tests.support.jobs import ROOT
from trainer.config.loading import resolved_text, spelled
from trainer.tasks.features.settings import FeaturesSettings


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Optimizer.learning_rte=0.1", "Did you mean Optimizer.learning_rate"),
        ("Optimiser.warmup=0.1", "Did you mean Optimizer.warmup"),
        ("Training.learning_rate=0.1", "Did you mean Optimizer.learning_rate"),
        ("Training.batch_size=0", "Training.batch_size is 0, but must be a whole number from 1 up"),
        ("Training.batch_size=True", "Training.batch_size is True"),
        ("Optimizer.warmup=100", "a number from 0 to 1"),
        ("Hardware.precision='fp16'", '"float16"'),
        ("Data.train=train.csv", "Text needs quotes"),
        ("Data.train='unclosed", "not valid gin"),
        ("Data.train=%PATH", "%PATH has no value"),
        ("eval/Data.max_length=8", "takes no scope"),
        ("Run.task=@Nothing", "Nothing"),
        ("import no_such_module", "no_such_module"),
        ("include 'gin/tasks/taging.gin'", "Did you mean gin/tasks/tagging.gin"),
    ],
)
def test_mistakes_are_named(binding, message):
    with pytest.raises(trainer.UserError, match=re.escape(message)):
        trainer.load_config([], [binding])


def test_later_ones_win_through_includes_macros_and_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/base.gin").write_text("include 'gin/tasks/seq2seq.gin'\r\nRun.seed = 1\r\nSIZE = 3\r\n")
    (tmp_path / "own/job.gin").write_text(
        "include 'base.gin'  # beside this file\nTraining:\n  batch_size = %SIZE\n  steps = 9\n"
        "Features.layers = [\n  1,\n  2,\n]\n"
    )
    config = trainer.load_config(["own/job.gin"], ["Run.seed=2", "SIZE=4"])
    assert (config.run.task, config.run.seed, config.get(FeaturesSettings).layers) == ("seq2seq", 2, [1, 2])
    assert (config.training.batch_size, config.training.steps) == (4, 9)


def test_the_saved_config_gives_the_same_config(tmp_path):
    awkward = 'a "b" \\ é 😀\nRun.seed = 5 # %x @y\u2028'
    config = trainer.load_config(["gin/quickstart.gin"], [f"Data.prefix={awkward!r}", "Data.delimiter='\"'"])
    (tmp_path / "config.gin").write_text(resolved_text(config))
    assert trainer.load_config([str(tmp_path / "config.gin")]) == config and config.data.prefix == awkward


@pytest.mark.parametrize(
    "path", sorted(str(path.relative_to(ROOT)) for path in (ROOT / "gin").rglob("*.gin"))
)
def test_every_shipped_file_is_valid(path):
    assert trainer.load_config([path]) != trainer.Config()


def test_the_reference_lists_every_parameter_with_its_default():
    rows = re.findall(
        r"^\| `(\w+\.\w+)` \| `(.*?)` \| \S", (ROOT / "docs/reference.md").read_text(), re.MULTILINE
    )
    assert dict(rows) == {name: spelled(value) for name, value in trainer.Config().parameters().items()}


def test_the_docs_name_only_parameters_and_files_that_exist():
    known = trainer.Config().parameters()
    scopes = "|".join({name.partition(".")[0] for name in known})
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        text = page.read_text()
        assert set(re.findall(rf"(?<![\w.])(?:{scopes})\.[a-z_0-9]+", text)) <= known.keys(), page
        for link in re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"(?s)```.*?```", "", text)):
            assert (page.parent / link).exists(), (page, link)
        for path in re.findall(r"\bgin/[\w/]+\.\w+", text):
            assert (ROOT / path).exists(), (page, path)
