"""Settings of `tune`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from warplab.core.config.base import Auto, Count, Section

Objective = Literal["knn", "label-free"]
Choice = bool | int | float | str | None


class Dimension(Section):
    """The search space of one setting: a range, or `choices` (also written as a bare list)."""

    low: float | None = None
    high: float | None = None
    log: bool = False
    or_zero: bool = False  # also try 0, which disables a transform or a loss term
    choices: list[Choice] | None = None

    @model_validator(mode="after")
    def _validate_range_or_choices(self) -> Self:
        if self.choices and (self.low, self.high, self.or_zero) == (None, None, False):
            return self
        if self.choices is not None or self.low is None or self.high is None:
            raise ValueError("must be a list of choices, or a range such as {low: 1, high: 9}")
        if self.low >= self.high:
            raise ValueError("needs a low that is below its high")
        if self.log and self.low <= 0:
            raise ValueError("needs low above 0 with log: true; to also try 0, set or_zero: true")
        return self


def _wrap_choices(value: Any) -> Any:
    return value if isinstance(value, dict | Dimension) else {"choices": value}


class TuneConfig(Section):
    trials: Count = 30  # total number in the study
    effort: Annotated[float, Field(gt=0, le=1, strict=True)] = 0.5  # fraction of full training
    objective: Objective | Auto = "auto"
    sampler: Literal["tpe", "random"] = "tpe"
    prune: bool = True
    checks: Annotated[int, Field(ge=0, strict=True)] = 3  # seeds to retrain the best trial with
    # Keyed by dotted config key. If non-empty, it replaces the method's default search space.
    space: dict[str, Annotated[Dimension, BeforeValidator(_wrap_choices)]] = Field(default={})
