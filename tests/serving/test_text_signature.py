"""`serving_text` gives what predict gives, and a version's export leaves the others alone."""

import json
import random
import shutil
from pathlib import Path

import pytest
import safetensors.numpy
import tensorflow as tf
import transformers

import trainer
from tests.serving.test_graph_tokenizers import ALBERT, BERT, OTHERS, ROBERTA, random_texts, real
from tests.support import jobs
from trainer.saved_model.checks import HARD_TEXTS
from trainer.serving.tokenizer.detokenizer import Detokenizer
from trainer.serving.tokenizer.offsets import Offsets
from trainer.tasks.tagging import serving as tagging

TEXTS = [
    "Zoë Müller 😀 flew from São Paulo to Zu\u0308rich 👍🏽.",
    "",
    "\u200b Jose\u0301 \t met  Angela Merkel 🎉",
    "w1 [MASK] w2s w3ing . " * 30,
    "user w1 [SEP] assistant",
    'She joined "Google" (London) after leaving Microsoft/Apple.',
]
STORY = (
    "Après le dîner 🍽️, Zoë Müller 😀 left São Paulo. "
    "She flew to Zürich in 1998 with Jose\u0301 Álvarez 👍🏽, a chef."
)
QUESTIONS = [
    ("Who left São Paulo?", STORY),
    ("Where did Zoë 😀 fly to?", "The weather was mild 🌤️ that year. " * 60 + STORY),
    ("  Who is a chef?", STORY),
    ("Who?", ""),
    ("w1 " * 80, "w2 w3s w4 . " * 20),
]
ENTITY_OUTPUTS = {
    "entities": ("text", ""),
    "entity_labels": ("label", ""),
    "entity_starts": ("start", -1),
    "entity_ends": ("end", -1),
    "entity_scores": ("score", 0),
}


def assert_serves_as_it_predicts(folder, task, model, parameters=()):
    config = trainer.load_config(
        [],
        [*jobs.bindings({"Run_task": task, "Model_name": model, "Run_output_dir": str(folder)}), *parameters],
    )
    loaded = tf.saved_model.load(trainer.run(config, "export")["path"])
    predictor = trainer.load(model, [*parameters, f"Run.task={task!r}"])
    if task == "question_answering":
        questions, contexts = zip(*QUESTIONS, strict=True)
        served = loaded.signatures["serving_text"](text=tf.constant(questions), pair=tf.constant(contexts))
        wanted = predictor.predict({"question": questions, "context": contexts})
    else:
        served = loaded.signatures["serving_text"](text=tf.constant(TEXTS))
        wanted = predictor.predict(TEXTS)
    for name, values in served.items():
        found = json.loads(json.dumps(values.numpy().tolist(), default=bytes.decode))
        if name in ENTITY_OUTPUTS:
            key, padding = ENTITY_OUTPUTS[name]
            for own, line in zip(found, wanted, strict=True):
                row = [entity[key] for entity in line["entities"]]
                assert own == pytest.approx(row + [padding] * (len(own) - len(row)), abs=1e-4), name
            continue
        column = [line.get(name, False) if name == "truncated" else line[name] for line in wanted]
        column = [-1 if value is None else value for value in column]
        if values.shape.rank == 2:
            column = [row + [""] * (values.shape[1] - len(row)) for row in column]
        assert found == column, name
    return wanted


@pytest.mark.parametrize(
    ("task", "family", "parameters"),
    [
        ("tagging", "bert", []),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (
                    "question_answering",
                    "bert",
                    ["QuestionAnswering.allow_no_answer=True", "QuestionAnswering.stride=3"],
                ),
                ("masked_lm", "bert", ["Data.prefix='w5 '"]),
                ("seq2seq", "bart", ["Data.prefix='w5 '"]),
                ("causal_lm", "llama", []),
                ("causal_lm", "electra-decoder", ["Data.as_chat=False"]),
            ]
        ),
    ],
)
def test_tiny_models(zoo, tmp_path, task, family, parameters):
    parameters = [*parameters, "Data.max_length=24", "Generation.max_new_tokens=6"]
    assert_serves_as_it_predicts(tmp_path, task, zoo.model(family, task, shallow=True), parameters)


@pytest.mark.slow
def test_a_real_tagger(tmp_path):
    wanted = assert_serves_as_it_predicts(tmp_path, "tagging", "dslim/bert-base-NER", ["Data.max_length=64"])
    assert wanted[0]["tags"][:2] == ["B-PER", "I-PER"]
    pipeline = transformers.pipeline("ner", "dslim/bert-base-NER", aggregation_strategy="first")
    theirs = pipeline(TEXTS[-1])
    assert [entity["word"] for entity in theirs] == ["Google", "London", "Microsoft", "Apple"]
    for own, entity in zip(wanted[-1]["entities"], theirs, strict=True):
        same = {"text": entity["word"], "label": entity["entity_group"], "score": float(entity["score"])}
        assert own == pytest.approx(same | {"start": entity["start"], "end": entity["end"]}, abs=1e-4)


@pytest.mark.slow
def test_a_real_answerer(tmp_path):
    wanted = assert_serves_as_it_predicts(
        tmp_path,
        "question_answering",
        "distilbert/distilbert-base-cased-distilled-squad",
        ["Data.max_length=128"],
    )
    assert [line["answer"] for line in wanted[:2]] == ["Zoë Müller", "Zürich"]


@pytest.mark.slow
def test_a_real_generator(tmp_path):
    wanted = assert_serves_as_it_predicts(
        tmp_path, "causal_lm", "distilbert/distilgpt2", ["Generation.max_new_tokens=8", "Data.max_length=64"]
    )
    assert all(line["text"] for line in wanted)


def stripped(text, start, end):
    span = text[start:end]
    return span.strip() and (start + len(span) - len(span.lstrip()), span.strip())


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, ALBERT, ROBERTA, *OTHERS])
def test_offsets_and_decoding_equal_the_librarys(name):
    tokenizer, graph = real(name)
    texts = [*HARD_TEXTS, *TEXTS, STORY]
    starts, ends = Offsets(graph, tokenizer.backend_tokenizer)(tf.constant(texts))
    wanted = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
    for text, *own, theirs in zip(
        texts, starts.to_list(), ends.to_list(), wanted["offset_mapping"], strict=True
    ):
        assert [stripped(text, *span) for span in zip(*own, strict=True)] == [
            stripped(text, *span) for span in theirs
        ]

    rng = random.Random(0)
    rows = tokenizer([*texts, *random_texts()])["input_ids"]
    rows += [[rng.randrange(rng.choice([300, len(tokenizer) + 99])) for _ in range(9)] for _ in range(500)]
    decoded = Detokenizer(tokenizer, skips_special=True)(tf.ragged.constant(rows, tf.int32))
    assert [text.decode() for text in decoded.numpy()] == [
        tokenizer.decode(row, skip_special_tokens=True) for row in rows
    ]


@pytest.mark.slow
def test_a_text_signature_that_disagrees_or_cannot_be_built_is_left_out(zoo, tmp_path, monkeypatch, caplog):
    settings = zoo.job("tagging", shallow=True)

    def signatures(folder, model):
        config = jobs.config(settings, Model_name=str(model), Run_output_dir=str(tmp_path / folder))
        return list(tf.saved_model.load(trainer.run(config, "export")["path"]).signatures)

    unsupported = shutil.copytree(settings["Model_name"], tmp_path / "unsupported")
    transformers.AutoTokenizer.from_pretrained(unsupported, split_special_tokens=True).save_pretrained(
        unsupported
    )
    assert signatures("unbuilt", unsupported) == ["serving_default"]
    assert "serving_text is left out. The tokenizer cannot" in caplog.text
    monkeypatch.setattr(tagging, "_places_in_windows", lambda sizes, *_: 0 * sizes)
    assert signatures("wrong", settings["Model_name"]) == ["serving_default"]
    assert "tags differs from predict's" in caplog.text


@pytest.mark.slow
def test_a_version_leaves_the_others_alone(zoo, tmp_path):
    (tmp_path / "saved_model/1").mkdir(parents=True)
    (tmp_path / "saved_model/1/saved_model.pb").write_text("another program's")
    settings = zoo.job(shallow=True)
    jobs.run(tmp_path, settings, "export", Export_version=2)
    second = (tmp_path / "saved_model/2/saved_model.pb").stat().st_ino
    assert trainer.run(jobs.config(settings, Run_output_dir=str(tmp_path)), "export")["path"].endswith("/2")
    other = shutil.copytree(settings["Model_name"], tmp_path / "confidential")
    weights = safetensors.numpy.load_file(other / "model.safetensors")
    weights["classifier.bias"] = weights["classifier.bias"] + 1
    safetensors.numpy.save_file(weights, other / "model.safetensors")
    third = jobs.run(tmp_path, settings, "export", Model_name=str(other)).path("saved_model/3")
    signatures = tf.saved_model.load(third).signatures
    assert set(signatures) == {"serving_default", "serving_text", "token_ids", "tokenize"}
    for file in filter(Path.is_file, Path(third).rglob("*")):
        assert not any(str(folder).encode() in file.read_bytes() for folder in (tmp_path, jobs.ROOT))
    assert (tmp_path / "saved_model/2/saved_model.pb").stat().st_ino == second
    with pytest.raises(trainer.UserError, match="did not write.*saved_model/1/"):
        jobs.run(tmp_path, settings, "export", Export_version=1)
    assert (tmp_path / "saved_model/1/saved_model.pb").read_text() == "another program's"
