"""Runs the stages of --mode=check: the reference, the planned layout, then each feature if they differ."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import tensorflow as tf

from trainer.checking.chief import run_on_chief
from trainer.checking.comparison import (
    TOLERANCES,
    WIDEST_TOLERANCES,
    Errors,
    Measurement,
    measure_errors,
    widen_tolerances,
)
from trainer.checking.layouts import (
    FEATURES,
    REFERENCE,
    Layout,
    enter_runtime,
    needs_all_devices,
    switch_on_features,
    uses_feature,
)
from trainer.checking.stage import Stage
from trainer.checking.workload import Workload, remove_dropout
from trainer.checkpoints.store import CheckpointStore
from trainer.errors import UserError
from trainer.runtime import machine
from trainer.runtime.devices import Runtime
from trainer.runtime.peers import CONNECTION_ERRORS
from trainer.storage.scratch import scratch_folder
from trainer.tracing.gradient_registry import collect_models

logger = logging.getLogger("trainer")

# The table has these rows, and one for each feature of a layout.
REFERENCE_ROW = "reference"
PLANNED_ROW = "as planned"
RESUME_ROW = "save and resume"

COMPUTED = "computed"  # only for the reference, which is compared with nothing
AGREES = "agrees"
DISAGREES = "disagrees"
INCLUDED = "included"  # tested as part of a stage in an earlier row
NOT_USED = "not used"  # by this job on these devices
NOT_RUN = "not run"


@dataclass(frozen=True)
class Row:
    """A row of the table. Its note never quotes an error, which may hold paths or the user's text."""

    name: str
    result: str
    note: str = ""
    errors: dict[str, float | None] | None = None
    tolerances: dict[str, float | None] | None = None
    rounding: dict[str, float | None] | None = None  # the CPU's own errors, if they set the tolerances
    losses: list[float] | None = None
    grad_norms: list[float] | None = None


@dataclass
class Findings:
    layout: Layout  # the layout that the planned stage ended up with
    rows: dict[str, Row] = field(default_factory=dict)
    first_disagreement: str | None = None
    first_step_seconds: float | None = None
    step_seconds: float | None = None


def _judge_row(name: str, found: Measurement, errors: Errors, tolerances: Errors) -> Row:
    agrees = not found.defect and errors.are_within(tolerances)
    return Row(
        name,
        AGREES if agrees else DISAGREES,
        found.defect,
        errors=asdict(errors),
        tolerances=asdict(tolerances),
        losses=found.losses,
        grad_norms=found.grad_norms,
    )


class Procedure:
    """Every worker must run it. The chief compares and broadcasts each row, so all take the same branches."""

    def __init__(
        self, workload: Workload, planned: Layout, runtime: Runtime, store: CheckpointStore, scratch: Path
    ) -> None:
        self._workload = workload
        self._planned = planned
        self._runtime = runtime
        self._store = store
        self._scratch = scratch
        self._reference: Measurement | None = None  # only on the chief
        self._rounding: dict[str, Errors | None] = {}  # by precision
        self._findings = Findings(planned)
        for name in (REFERENCE_ROW, PLANNED_ROW, *FEATURES, RESUME_ROW):
            is_unused = name in FEATURES and not uses_feature(planned, name)
            self._record(Row(name, NOT_USED if is_unused else NOT_RUN))

    def run(self) -> Findings:
        self._findings.first_disagreement = self._find_disagreement()
        return self._findings

    def _find_disagreement(self) -> str | None:
        logger.info("Computing the reference on the CPU.")
        if self._record(self._broadcast_row(self._compute_reference)).result != COMPUTED:
            return REFERENCE_ROW
        logger.info("Running the planned layout.")
        planned = self._record(self._run_planned())
        if planned.result == NOT_RUN:
            raise UserError(
                "A device ran out of memory with a few of the model's layers. "
                "Lower Training.micro_batch_size or Data.max_length."
            )
        stages = list(switch_on_features(self._findings.layout))
        if planned.result == DISAGREES:
            return self._find_feature(stages, planned)
        for features, _ in stages:
            self._record_included(features)
        return RESUME_ROW if self._findings.rows[RESUME_ROW].result == DISAGREES else None

    def _find_feature(self, stages: list[tuple[tuple[str, ...], Layout]], planned: Row) -> str:
        suspects: list[str] = []  # those switched on since the last stage that agreed
        for features, layout in stages:
            name = features[0]
            suspects += features
            if layout == self._findings.layout:
                row = replace(planned, name=name)
            else:
                logger.info("Running again, with each feature up to %s.", name)
                row = self._run_feature(name, layout)
            self._record(row)
            self._record_included(features[1:])
            if row.result == DISAGREES:
                break
            if row.result == AGREES:
                suspects = []
        return " or ".join(suspects) or PLANNED_ROW

    def _record(self, row: Row) -> Row:
        self._findings.rows[row.name] = row
        return row

    def _record_included(self, features: tuple[str, ...]) -> None:
        for feature in features:
            self._record(Row(feature, INCLUDED))

    def _broadcast_row(self, make_row: Callable[[], Row]) -> Row:
        return Row(**run_on_chief(self._runtime, lambda: asdict(make_row())))

    # The stages.

    def _run_stage(
        self, layout: Layout, use: Callable[[Stage], Measurement] = Stage.train, dropout: bool = True
    ) -> Measurement | Row:
        """Builds a model in this layout, measures it and frees it. A failure gives a row with no name."""
        is_alone = self._runtime.workers == 1 or not needs_all_devices(layout, self._runtime)
        workload = self._workload if dropout else remove_dropout(self._workload)
        try:
            with enter_runtime(layout, self._runtime) as runtime, scratch_folder(self._scratch) as scratch:
                return use(Stage(workload, layout, runtime, scratch))
        except tf.errors.OpError as error:
            # Other workers would be left in a collective, and a lost host says nothing about results.
            if not is_alone or (self._runtime.pod and isinstance(error, CONNECTION_ERRORS)):
                raise
            if isinstance(error, tf.errors.ResourceExhaustedError):
                return Row("", NOT_RUN, "out of memory")
            logger.warning("TensorFlow failed: %s", error.message)
            return Row("", DISAGREES, f"TensorFlow raised {type(error).__name__}")
        finally:
            collect_models()  # The next stage needs the memory.

    def _compute_reference(self) -> Row:
        found = self._run_stage(REFERENCE)
        if isinstance(found, Row):
            return replace(found, name=REFERENCE_ROW)
        self._reference = found
        result = DISAGREES if found.defect else COMPUTED
        return Row(REFERENCE_ROW, result, found.defect, losses=found.losses, grad_norms=found.grad_norms)

    def _run_feature(self, name: str, layout: Layout) -> Row:
        if not needs_all_devices(layout, self._runtime):
            return self._broadcast_row(lambda: self._compare(name, layout, self._run_stage(layout)))
        found = self._run_stage(layout)
        return self._broadcast_row(lambda: self._compare(name, layout, found))

    def _run_planned(self) -> Row:
        found = self._run_stage(self._planned, self._train_and_resume)
        layout = self._findings.layout
        for feature in FEATURES:
            if uses_feature(self._planned, feature) and not uses_feature(layout, feature):
                self._record(Row(feature, NOT_RUN, "the smaller job does not call for it"))
        return self._broadcast_row(lambda: self._compare(PLANNED_ROW, layout, found))

    def _train_and_resume(self, stage: Stage) -> Measurement:
        self._findings.layout = stage.layout
        unbroken = stage.train(self._store)
        self._findings.first_step_seconds = stage.results[0].seconds
        self._findings.step_seconds = min(result.seconds for result in stage.results[1:])
        if not run_on_chief(self._runtime, lambda: unbroken.defect):
            self._record(self._resume(stage, unbroken))
        return unbroken

    def _resume(self, stage: Stage, unbroken: Measurement) -> Row:
        logger.info("Resuming from the checkpoint of step 1.")
        if not stage.restore(self._store):
            return Row(RESUME_ROW, DISAGREES, "the checkpoint cannot be read back")
        if not stage.holds_saved_state():
            return Row(RESUME_ROW, DISAGREES, "the restored state is not the saved one")
        resumed = stage.finish_steps()
        # A GPU adds in no fixed order, so the same steps need not give the same bits.
        tolerances = TOLERANCES[stage.layout.precision]
        return self._broadcast_row(
            lambda: _judge_row(RESUME_ROW, resumed, measure_errors(resumed, unbroken), tolerances)
        )

    # What the chief does alone.

    def _compare(self, name: str, layout: Layout, found: Measurement | Row) -> Row:
        if isinstance(found, Row):
            return replace(found, name=name)
        assert self._reference
        # A pod's hosts round the factors of a float32 product to bfloat16, whatever this process asks.
        precision = "bfloat16" if layout.device == "TPU" and self._runtime.pod else layout.precision
        errors = measure_errors(found, self._reference)
        tolerances = TOLERANCES[precision]
        may_be_rounding = precision != "float32" and errors.are_within(WIDEST_TOLERANCES)
        if errors.are_within(tolerances) or not may_be_rounding:
            return _judge_row(name, found, errors, tolerances)
        if precision not in self._rounding:
            self._rounding[precision] = self._measure_rounding(precision)
        rounding = self._rounding[precision]
        if rounding is None:
            return _judge_row(name, found, errors, tolerances)
        row = _judge_row(name, found, errors, widen_tolerances(tolerances, rounding))
        return replace(row, rounding=asdict(rounding))

    def _measure_rounding(self, precision: str) -> Errors | None:
        """The errors of half precision alone. Dropout is off, so a wrong mask cannot widen the tolerances."""
        logger.info("Measuring on the CPU how much %s rounds this model.", precision)
        exact = self._run_stage(REFERENCE, dropout=False)
        # Without XLA, most CPUs multiply half-precision matrices very slowly.
        half = replace(REFERENCE, precision=precision, xla=not machine.has_tpu_build())
        rounded = self._run_stage(half, dropout=False)
        if isinstance(exact, Row) or isinstance(rounded, Row) or exact.defect or rounded.defect:
            return None
        return measure_errors(rounded, exact)
