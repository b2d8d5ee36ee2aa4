"""--mode=compare, --help and --version, none of which needs TensorFlow."""

import html.parser
import importlib.metadata
import subprocess
import sys

import pytest

import trainer
from tests import jobs
from tests.zoo import write_jsonl
from trainer.commands import COMPARE, MODES

MARKUP = "<img src=x onerror=alert(1)>&amp;"
WITHOUT_TENSORFLOW = (
    "import runpy, sys; sys.modules['tensorflow'] = None; runpy.run_module('trainer', run_name='__main__')"
)


def command(*arguments, cwd=None):
    return subprocess.run(
        [sys.executable, "-c", WITHOUT_TENSORFLOW, *arguments], capture_output=True, text=True, cwd=cwd
    )


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def runs(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    records = [
        each | {"label": each["label"].replace("red", MARKUP)} for each in zoo.records("classification")
    ]
    file = write_jsonl(folder / "rows.jsonl", records)
    settings = zoo.job(shallow=True, Data_train=file, Data_eval=file, Training_steps=2)
    return [
        jobs.run(folder / "plain", settings),
        jobs.run(folder / MARKUP, settings, Optimizer_learning_rate=0.02),
    ]


def test_the_table_and_the_page(runs, tmp_path):
    with open(runs[0].path("config.gin"), "a") as config:
        config.write("import a_module_that_must_not_be_looked_for\n")
    done = command("--mode=compare", *(run.folder for run in runs), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = {line.split()[0]: line.split()[1:] for line in done.stdout.splitlines()}
    assert rows["loss"] == [f"{run.json('eval.json')['loss']:.4f}" for run in runs]
    assert rows["Optimizer.learning_rate"] == ["0.003", "0.02"]
    assert [name for name in rows if name.startswith(("Run.", "Data.", "Model.", "Training."))] == []
    page = Page((tmp_path / "compare.html").read_text())
    assert "img" not in page.tags and "script" not in page.tags
    assert {MARKUP, runs[1].folder, "Training loss", "Evaluation accuracy"} <= set(page.texts)


def test_what_is_refused(runs, tmp_path):
    def compare(*folders):
        return trainer.run(
            jobs.config({"Compare_runs": list(folders), "Run_output_dir": str(tmp_path)}), "compare"
        )

    with pytest.raises(trainer.UserError, match="two or more"):
        compare(runs[0].folder)
    with pytest.raises(trainer.UserError, match="model is no run's folder"):
        compare(runs[0].folder, runs[0].model)
    assert compare(runs[0].folder, runs[1].folder) == compare(runs[0].folder, runs[1].folder)
    (tmp_path / "compare.html").write_text("mine")
    with pytest.raises(trainer.UserError, match="did not write"):
        compare(runs[0].folder, runs[1].folder)
    assert (tmp_path / "compare.html").read_text() == "mine"


def test_help_and_version(tmp_path):
    shown = command("--help", cwd=tmp_path)
    assert shown.returncode == 0
    assert all(f"\n  {mode} " in shown.stdout for mode in (*MODES, COMPARE))
    assert all(
        str(file.relative_to(jobs.ROOT)) in shown.stdout for file in (jobs.ROOT / "gin").rglob("*.gin")
    )
    assert command("--version").stdout == f"tf-trainer {importlib.metadata.version('tf-trainer')}\n"
