"""A job's parts, put together from its config: the task, its files and its model."""

import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from trainer.config import Config, Data, Model
from trainer.config.loading import put_in_force
from trainer.config.scopes import default_task_settings
from trainer.data import readers
from trainer.data.dataset import Dataset
from trainer.data.files import hub
from trainer.data.split import DataSchema
from trainer.data.versions import again_if_edited
from trainer.errors import UserError
from trainer.hub import truncation
from trainer.hub.adapters.applying import MERGED, TRAINED_SINCE_MERGE, with_adapter
from trainer.hub.adapters.lora import continued_lora, new_lora
from trainer.hub.adapters.reading import open_adapter
from trainer.hub.architecture import Architecture
from trainer.hub.pretrained import open_pretrained
from trainer.hub.quantization import with_quantization
from trainer.hub.weights import StartingWeights
from trainer.jobs.datasets import DatasetBuilder
from trainer.jobs.token_rows import choose_token_rows
from trainer.layers.parameters import Lora, TokenRows
from trainer.models.spec import Tuning, with_dropout
from trainer.models.transformer import TEACHER_PREFIX, Transformer, check_tuning
from trainer.tasks.parts import FrozenModel, PretrainedHead, Setup, get_part
from trainer.tasks.registry import task_class

logger = logging.getLogger("trainer")


def _resolve_paths(data: Data, purpose: str | None) -> Data:
    """A folder or a data set with splits stands for one of them. A mixture gets a name, for messages."""
    data = hub.replace_paths(data, lambda path: path)
    roles = ["predict"] if purpose == "predict" else ["train", "eval", "corpus", "predict"]
    paths: dict[str, Any] = {role: getattr(data, role) for role in roles}
    paths = {role: path and readers.split_folder(path, role) for role, path in paths.items()}
    if data.mixture:
        paths["train"] = " + ".join(data.mixture)
    return replace(data, **paths)


class Job:
    """Everything that needs no device. `purpose` names the split that decides the labels.

    With `layers`, the model and any teacher or reference keep only about that many of theirs.
    """

    def __init__(
        self,
        config: Config,
        purpose: str | None,
        with_weights: bool = True,
        schema: DataSchema | None = None,
        is_frozen: bool = False,
        layers: int | None = None,
        trained_in_4_bits: bool = False,
    ) -> None:
        """`trained_in_4_bits` marks a reference that training held in 4 bits, even if it is an export."""
        put_in_force(config)
        self.training = purpose == "train"
        self.is_frozen = is_frozen
        self.layers = layers
        self.token_rows: TokenRows = {}
        if not self.training:
            scopes = tuple(type(scope)() if scope.is_training_only else scope for scope in config.tasks)
            config = replace(config, tasks=scopes)
        make_task = task_class(config)
        # One gin file serves every mode, so a trained model is never replaced by random weights.
        model = replace(config.model, random_weights=config.model.random_weights and self.training)
        if model.adapter and (model.random_weights or model.keras_model):
            raise UserError(
                "Model.adapter needs its base model, not Model.random_weights or Model.keras_model."
            )
        self.adapter = open_adapter(model.adapter, model.adapter_revision) if model.adapter else None
        if self.adapter and not model.revision:
            model = replace(model, revision=self.adapter.base_revision(model.name))
        if self.adapter and not model.quantization:
            model = replace(model, quantization=self.adapter.base_quantization)
        self.source = open_pretrained(model, with_weights)
        if self.training or trained_in_4_bits or not self._is_merged_export():
            self.source = with_quantization(self.source, model.quantization)
        elif model.quantization:
            logger.info(
                "%s is not quantised again, since that would round away what its adapter learnt. "
                "To run in 4 bits, set Model.name to its base and Model.adapter to the run's adapter/.",
                model.name,
            )
        if self.adapter:
            self.source = with_adapter(self.source, self.adapter, self.training)
        prefix = config.data.prefix or ("" if self.training else self.source.notes.get("prefix", ""))
        self.config = config = replace(
            config, model=model, data=replace(_resolve_paths(config.data, purpose), prefix=prefix)
        )
        self.task = make_task(config, self.source)
        self.task.schema = schema or DataSchema()
        if purpose in ("train", "eval") and not self.task.trains:
            raise UserError(f"The task {self.task.name} has no loss or score. Run it with --mode=predict.")
        self.frozen = self._open_frozen_job(with_weights) if purpose in ("train", "eval") else None
        self.datasets = DatasetBuilder(self.task)
        is_scanned = purpose in ("train", "eval") and (with_weights or config.data.train)
        scan = self.datasets.scan(str(purpose)) if is_scanned else None
        get_part(self.task, Setup).setup(scan, self.training)
        self.architecture = self._full_architecture = self._choose_architecture()
        if layers:
            self.architecture = truncation.truncate_architecture(self._full_architecture, layers)

    def _is_merged_export(self) -> bool:
        """Whether the model is a LoRA run's result, which the gin file of that run may now be naming."""
        merged = self.source.notes.get(MERGED, [])
        if self.adapter:
            return self.adapter.digest in merged
        return bool(merged) and not self.source.notes.get(TRAINED_SINCE_MERGE)

    def _trains_against_4_bits(self, reference: Model) -> bool:
        """Whether the reference is a base that this model holds in 4 bits, or did while it trained."""
        if Path(str(reference.name)).resolve() == Path(str(self.config.model.name)).resolve():
            return self.source.quantization is not None
        return not self.training and bool((self.source.notes.get("reference") or {}).get("quantization"))

    def _open_frozen_job(self, with_weights: bool) -> "Job | None":
        """The job of a teacher or reference that this one learns from."""
        task = get_part(self.task, FrozenModel)
        model = task.frozen_model(self.training)
        if model is None:
            return None
        # A classifier's teacher has its own limit and prefix. Any other frozen model reads this job's tokens.
        data = replace(self.config.data, max_length=None, prefix="")
        config = replace(self.config, model=model, data=data, tasks=default_task_settings())
        # Only its weights show whether a teacher of labels has a trained head.
        needs_weights = with_weights or not (task.frozen_is_reference or task.frozen_runs_each_step)
        is_frozen = not task.frozen_is_reference or task.frozen_runs_each_step or self.config.model.uses_lora
        try:
            job = Job(
                config,
                None,
                needs_weights,
                is_frozen=is_frozen,
                layers=self.layers,
                trained_in_4_bits=task.frozen_is_reference and self._trains_against_4_bits(model),
            )
        except UserError as error:
            raise UserError(f"The frozen model ({task.frozen_parameter}) cannot be used: {error}") from error
        task.frozen = job.task
        return job

    @property
    def teacher(self) -> "Job | None":
        """The frozen model's job, if that model runs in each step."""
        return self.frozen if get_part(self.task, FrozenModel).frozen_runs_each_step else None

    @property
    def head_hidden_size(self) -> int | None:
        stored = self.source.notes.get("head_hidden_size")
        return self.config.model.head_hidden_size or (
            stored if self.source.notes.get("task") == self.task.name else None
        )

    def _choose_architecture(self) -> Architecture:
        options = self.config.model
        request = get_part(self.task, PretrainedHead).head()
        architecture = self.source.architecture(request)
        spec = replace(architecture.spec, after_pooling=request.after_pooling)
        if get_part(self.task, FrozenModel).disables_dropout():
            spec = with_dropout(spec, 0.0)
        if options.dropout is not None:
            spec = with_dropout(spec, options.dropout)
        if options.attention_dropout is not None:
            spec = with_dropout(spec, options.attention_dropout, "attention_dropout")
        if self.head_hidden_size:
            if not spec.heads or "language" in spec.heads:
                raise UserError(
                    "Model.head_hidden_size is for classification, tagging and question answering."
                )
            heads = {name: replace(head, hidden=self.head_hidden_size) for name, head in spec.heads.items()}
            spec = replace(spec, heads=heads)
        if options.keras_model and "language" in spec.heads:
            raise UserError(
                f"Model.keras_model cannot be used for {self.task.name}, which needs a table of words."
            )
        if self.source.notes.get("keras_model") and not options.keras_model:
            raise UserError(
                f"{self.source.name} holds your own Keras model. Set Model.keras_model as in training."
            )
        return replace(architecture, spec=spec)

    @functools.cached_property
    def lora(self) -> Lora | None:
        lora: Lora | None
        if self.adapter:
            lora = continued_lora(self.config.model, self._full_architecture, self.source, self.adapter)
        else:
            lora = new_lora(self.config.model, self._full_architecture)
        if lora and get_part(self.task, FrozenModel).disables_dropout():
            lora = replace(lora, dropout=0.0)
        return truncation.truncate_lora(lora, self.architecture.spec) if lora and self.layers else lora

    @property
    def trainable_layers(self) -> int | None:
        wanted = self.config.model.trainable_layers
        if not self.layers:
            return wanted
        return truncation.truncate_trainable_layers(
            wanted, self._full_architecture.spec, self.architecture.spec
        )

    def choose_token_rows(self, train: Dataset) -> None:
        """Call it before `build`, since these rows are weights of the model."""
        self.token_rows = choose_token_rows(self.config.model, self.source, self.architecture, train)

    def tuning(self, precision: str) -> Tuning:
        options = self.config.model
        freezes = options.uses_lora or options.trainable_layers is not None
        if self.training and freezes and (self.source.may_lack or options.keras_model):
            raise UserError(
                "Model.lora_rank and Model.trainable_layers freeze weights, but Model.decoder_name and "
                "Model.keras_model bring new ones that must train. Train in full first."
            )
        quantization = self.source.quantization
        if self.training and quantization and not options.uses_lora and options.trainable_layers != 0:
            raise UserError(
                f"{self.source.name} is held in 4 bits, and such weights cannot train. Train LoRA adapters "
                "on them, with Model.lora_rank=16, or train an unquantised model."
            )
        if self.training:
            tuning = Tuning(precision, self.trainable_layers, self.lora, token_rows=self.token_rows)
        else:
            # An adapter cannot be merged into 4 bits, so it runs beside them as it did in training.
            lora = self.source.lora if quantization else None
            tuning = Tuning(precision, lora=lora, frozen=self.is_frozen)
        tuning = replace(tuning, quantization=quantization)
        check_tuning(self.architecture.spec, tuning)
        return tuning

    def build(self, precision: str, prefix: str = "") -> Transformer:
        """Builds the abstract model, whose weights have no storage yet."""
        keras.utils.set_random_seed(self.config.run.seed % 2**32)  # for the user's own layers
        make = self.config.model.keras_model
        body = functools.partial(make, self.architecture.spec.body.vocabulary) if make else None
        model = Transformer(self.architecture.spec, self.tuning(precision), body, prefix)
        if self.teacher:
            model.teacher = self.teacher.build(precision, TEACHER_PREFIX)
        for name, layer in self.task.own_layers(model.hidden_size).items():
            if not layer.built:
                raise UserError(
                    f"The layer {name!r} from own_layers has no weights yet. Call its build method."
                )
            model.adopt(name, layer)
        if self.training and not model.trained:
            remedy = "Raise Model.trainable_layers."
            if self.source.quantization:
                remedy = "Train LoRA adapters, with Model.lora_rank=16 and Model.trainable_layers=None."
            raise UserError(
                f"No weight would train: this model's head is its frozen table of words. {remedy}"
            )
        return model

    def starting_weights(self, model: Transformer) -> StartingWeights:
        reshaped = self.head_hidden_size != self.source.notes.get("head_hidden_size")
        # The task's source also has the tensors of any layers after the pooling.
        weights = StartingWeights(model, self.task.source, self.architecture, self.config.run.seed)
        head = get_part(self.task, PretrainedHead)
        if reshaped and (head.new_output or self.head_hidden_size):
            weights.forget(r"heads\.\w+\.(output|hidden)\.")
        elif head.kept_rows:
            weights.keep_rows(r"heads\.\w+\.output\.", head.kept_rows)
        elif head.new_output:
            weights.forget(r"heads\.\w+\.output\.")
        weights.check()
        if not self.training and weights.new:
            raise UserError(
                f"{self.source.name} has no trained weights for {', '.join(weights.new_modules())}, so its "
                "answers would be random. Train it first, then set Model.name to the run's model/ folder."
            )
        if self.teacher and model.teacher:
            weights.teacher = self.teacher.starting_weights(model.teacher)
        return weights


@again_if_edited
def training_job(config: Config, schema: DataSchema | None = None) -> tuple[Job, Dataset, Dataset | None]:
    """The job, its training data and its evaluation data. No data file is read after this."""
    job = Job(config, "train", schema=schema)
    train, evaluation = job.datasets.for_training()
    if evaluation and job.config.data.eval:
        trained = [source.split.path for source in train.sources or [train]]
        readers.check_not_trained_on(evaluation.split.path, trained)
    return job, train, evaluation


@again_if_edited
def inference_job(config: Config, split: str) -> tuple[Job, Dataset]:
    job = Job(config, split)
    return job, job.datasets.dataset(split)
