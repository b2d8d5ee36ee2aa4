"""The gin scope QuestionAnswering."""

from trainer.config.settings import Count, Settings, Whole


class QuestionAnsweringSettings(Settings):
    stride: Whole | None = None
    max_question_length: Count = 64
    max_answer_length: Count = 30
    allow_no_answer: bool | None = None

    affect_encoding = ("stride", "max_question_length")
    affect_predictions = ("stride", "max_question_length", "max_answer_length", "allow_no_answer")
    may_change_on_resume = ("max_answer_length", "allow_no_answer")
    depend_on_length = ("stride",)
