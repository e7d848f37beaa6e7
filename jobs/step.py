"""A step: the unit of work that one worker does, and that is safe to do twice."""

from enum import StrEnum
from typing import NamedTuple


class Action(StrEnum):
    """What a step does. A job's steps come in this order."""

    ENCODE = "encode"
    """Turn one shard of the training set into features."""
    PREPARE = "prepare"
    """Work out what the submitter could not, such as a model's classes or the best settings."""
    FIT = "fit"
    """Train one model. A job with folds has one for each."""
    SCORE = "score"
    REDUCE = "reduce"


class Step(NamedTuple):
    action: Action
    shard: int = 0
    """Which of the job's steps with this action it is."""

    def __str__(self) -> str:
        """As messages, leases and progress functions spell it: `12`, `fit` or `encode-3`."""
        if self.action is Action.SCORE:
            return str(self.shard)
        return f"{self.action}-{self.shard}" if self.shard else self.action.value

    @classmethod
    def parse(cls, text: str) -> "Step":
        action, shard = text.rstrip("-0123456789"), text.rpartition("-")[2]
        return cls(Action(action or Action.SCORE), 0 if shard == action else int(shard))

    @property
    def name(self) -> str:
        """For a sentence."""
        return f"shard {self}" if self.action is Action.SCORE else f"the {self} step"


FIT, REDUCE = Step(Action.FIT), Step(Action.REDUCE)
