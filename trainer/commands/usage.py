"""What --help and --version print."""

import importlib.metadata
import textwrap

from trainer.config.loading import shipped_files

_HELP = """\
Fine-tunes Hugging Face checkpoints with TensorFlow.

  python -m trainer [--mode=MODE] --gin_file=FILE --gin_param='Scope.name=value'
  python -m trainer --mode=compare RUN_FOLDER RUN_FOLDER...

Flags:
  --gin_file    a gin file: local, on gs:// or one of those below; repeats
  --gin_param   one setting, which wins over the files; repeats
  --mode        one of the modes below
  --version     print the version

Modes:
  train     train on Data.train; the same command resumes it (the default)
  eval      score Model.name on Data.eval
  predict   write predictions.jsonl for Data.predict
  export    write Model.name as a SavedModel, for TensorFlow Serving
  plan      work out memory and layout, without training
  find_lr   try learning rates, and suggest one
  check     test that these devices give the results of float32 on a CPU
  compare   show several runs' scores and settings, and write compare.html

Shipped gin files:
{files}

Example:
  python -m trainer --gin_file=gin/tasks/classification.gin \\
    --gin_param='Model.name="google/bert_uncased_L-2_H-128_A-2"' \\
    --gin_param='Data.train="reviews.csv"' \\
    --gin_param='Run.output_dir="runs/first"'

docs/reference.md describes every setting."""


def help_text() -> str:
    return _HELP.format(files=textwrap.indent("\n".join(shipped_files()), "  "))


def version_text() -> str:
    return f"tf-trainer {importlib.metadata.version('tf-trainer')}"
