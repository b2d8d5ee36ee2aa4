"""Whether the evaluation file is read by the columns that training reads."""

from trainer.data.split import Split
from trainer.errors import UserError


def check_same_columns(train: Split, evaluation: Split) -> None:
    """The files may call a column by different names, unless one of them has columns of both names."""
    if not (train.columns and evaluation.columns and train.header and evaluation.header):
        return
    for role, trained in train.columns.items():
        scored = evaluation.columns.get(role)
        if scored is None or set(scored) == set(trained):
            continue
        if set(trained) <= set(evaluation.header) or set(scored) <= set(train.header):
            raise UserError(
                f'The {role} is "{trained[0]}" in {train.path}, but would be "{scored[0]}" in '
                f"{evaluation.path}. Set Data.{role}_column to a column that both files have."
            )
