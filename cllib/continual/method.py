"""What the loop needs of a method."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self, dataclass_transform

import numpy as np
import pydantic
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cllib.continual.feed import Feed, Layout
from cllib.continual.sizes import state_bytes
from cllib.continual.stream import Stream
from cllib.errors import UsageError
from cllib.runs.experiment import STRICT, Settings, digest
from cllib.training.progress import Part, State, restore, save

GIVEN_BOUNDARIES = "given boundaries"


@dataclass_transform(kw_only_default=True)
def method[T](cls: type[T]) -> type[T]:
    """A dataclass of checked settings, to which `start` adds the state."""
    return pydantic.dataclasses.dataclass(config=STRICT, eq=False, kw_only=True)(cls)  # type: ignore[return-value]


class Method:
    """A method's settings are its fields, and its state is the attributes that end in `_`.

    The loop calls `start`, `learn` and `scores`, on tensors. `partial_fit` and `predict` do the
    same for arrays, so a baseline also works in a loop of your own.
    """

    name: ClassVar[str]  # in the store, so it stays when the class is renamed
    ranges: ClassVar[Mapping[str, tuple[float, float]]] = {}  # that tuning searches
    runs_on_gpu: ClassVar[bool] = True
    takes_rows_as_given: ClassVar[bool] = False  # and not in PyTorch's default type
    rounding: ClassVar[float] = 1e-6  # see `Experiment.miniature_tolerance`

    def start(self, layout: Layout, seeds: Sequence[int], device: torch.device) -> None:
        """Build the untrained state."""
        raise NotImplementedError

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        """Learn from a batch, and return a loss on it."""
        raise NotImplementedError

    def scores(self, x: Tensor) -> Tensor:
        """A score for each row and class, the highest being the prediction."""
        raise NotImplementedError

    def parts(self) -> dict[str, Part]:
        """All that it carries from batch to batch."""
        raise NotImplementedError

    def check(self, layout: Layout) -> None:
        """Fail now, before any run starts, if it cannot take such data."""
        self.changed().start(layout, [0], torch.device("cpu"))

    def is_given_boundaries(self) -> bool:
        return hasattr(self, "end_task")

    def boundary(self, feed: Feed, visit: int) -> None:
        """A task has ended."""
        if end_task := getattr(self, "end_task", None):
            end_task(*feed.recall(visit))

    def help(self) -> str:
        """What it gets, other than boundaries, that a learner of one batch at a time does not."""
        return ""

    def sees(self, stream: Stream) -> Stream:
        return stream

    def group(self) -> int:
        """The most seeds that it trains as one model."""
        return 1

    def is_convolutional(self) -> bool:
        return False

    def miniature(self) -> Method:
        """The same update rule, small enough for a stream of a few hundred digits."""
        return self

    def parameters(self) -> Settings:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

    def settings(self) -> Settings:
        return {"name": self.name} | self.parameters()

    def changed(self, **changes: object) -> Self:
        """An untrained copy."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def size(self) -> int:
        """The bytes of its state."""
        return state_bytes(self.state_dict())

    def state_dict(self) -> State:
        return save(self.parts())

    def load_state_dict(self, state: State) -> None:
        restore(self.parts(), state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Method) and self.settings() == other.settings()

    def __hash__(self) -> int:
        return hash(digest(self.settings()))

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learn from one batch. The first call needs every label of the stream, as `classes`."""
        x = as_rows(X)
        if not hasattr(self, "classes_"):
            if classes is None:
                raise UsageError("the first call of partial_fit needs classes=")
            labels = np.unique(classes)
            layout = Layout(np.shape(X)[1:], len(labels), float(x.min()), float(x.max()))
            self.start(layout, [int(torch.randint(2**31, ()))], torch.device("cpu"))
            self.classes_, self.steps_ = labels, 0
        if not np.isin(y, self.classes_).all():
            raise UsageError(f"y has labels that are not among the classes {self.classes_}")
        self.learn(x, torch.from_numpy(np.searchsorted(self.classes_, np.asarray(y))), self.steps_)
        self.steps_ += 1
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        if not hasattr(self, "classes_"):
            raise UsageError("call partial_fit before predict")
        with torch.no_grad():
            return self.classes_[self.scores(as_rows(X)).argmax(-1).numpy()]


def as_rows(X: ArrayLike | Tensor) -> Tensor:
    x = X if isinstance(X, Tensor) else torch.tensor(np.asarray(X))
    return x.flatten(1).to(torch.get_default_dtype())
