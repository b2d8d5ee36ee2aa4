"""--mode=compare, --help and --version, none of which needs TensorFlow."""

import html.parser
import importlib.metadata
import json
import shutil
import subprocess
import sys

import pytest

import trainer
from tests.support import jobs
from tests.support.zoo import write_jsonl
from trainer.api import COMPARE, MODES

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


def page_with_a_changed_copy(runs, tmp_path, files):
    copy = shutil.copytree(runs[0].folder, tmp_path / "copy", dirs_exist_ok=True)
    for name, text in files.items():
        (copy / name).write_text(text)
    settings = {"Compare_runs": [runs[1].folder, str(copy)], "Run_output_dir": str(tmp_path)}
    result = trainer.run(jobs.config(settings), "compare")
    return (tmp_path / "compare.html").read_text() + str(result)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("status.json", "[]"),
        ("status.json", '{"step": "two"}'),
        ("training_scores.json", '{"per_class": {"red": 1}}'),
        ("training_scores.json", '{"per_class": [1]}'),
        ("job.json", '{"identity": []}'),
        ("metrics.jsonl", '{"loss": 1}'),
        ("metrics.jsonl", "[1]"),
        pytest.param("metrics.jsonl", "[" * 100_000, id="nested"),
    ],
)
def test_json_of_the_wrong_shape_is_named(runs, tmp_path, name, text):
    with pytest.raises(trainer.UserError, match=f"copy/{name} is damaged"):
        page_with_a_changed_copy(runs, tmp_path, {name: text})


def test_the_page_says_whether_the_data_differs(runs, tmp_path):
    assert "data differs" not in page_with_a_changed_copy(runs, tmp_path, {})
    assert (
        runs[0].json("status.json")["evaluation_data"] == runs[0].json("job.json")["identity"]["Data.train"]
    )
    edited = {
        "Training data": {"job.json": json.dumps({"identity": {"Data.train": "other"}})},
        "Evaluation data": {"status.json": json.dumps({"evaluation_data": "other"})},
    }
    for data, files in edited.items():
        page = page_with_a_changed_copy(runs, tmp_path, files)
        assert f"{data.lower()} differs" in page and page.count("data differs") == 1


def test_secrets_in_a_config_are_masked(runs, tmp_path):
    lines = [
        "Run.task = 'x'",
        "MLflow.tracking_uri = 'https://me:invented-1@host'",
        "Own.login = 'invented-2'",
    ]
    page = page_with_a_changed_copy(
        runs, tmp_path, {"config.gin": "\n".join([*lines, "TOKEN = 'invented-2'"])}
    )
    assert "https://me:***@host" in page and "invented" not in page


def test_help_and_version(tmp_path):
    shown = command("--help", cwd=tmp_path)
    assert shown.returncode == 0
    assert all(f"\n  {mode} " in shown.stdout for mode in (*MODES, COMPARE))
    assert all(
        str(file.relative_to(jobs.ROOT)) in shown.stdout for file in (jobs.ROOT / "gin").rglob("*.gin")
    )
    assert command("--version").stdout == f"tf-trainer {importlib.metadata.version('tf-trainer')}\n"
