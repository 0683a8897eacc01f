"""A user's own method, as the loop sees it."""

import copy
import inspect
import pickle
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import Protocol, Self, runtime_checkable

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from cllib.continual.baselines.sgd import SGD
from cllib.continual.feed import Feed, Layout
from cllib.continual.fingerprint import fingerprint
from cllib.continual.method import Method
from cllib.continual.sizes import state_bytes
from cllib.continual.torch_method import TorchMethod
from cllib.errors import UsageError
from cllib.runs.experiment import Settings
from cllib.training.progress import CannotResume, State
from cllib.training.seeds import global_random_state, set_global_random_state

# The learner that this process last paused. If its next slice runs here too, it is not rebuilt.
_paused: dict[str, Estimator] = {}


@runtime_checkable
class Estimator(Protocol):
    partial_fit: Callable[..., object]
    predict: Callable[..., object]


def as_method(given: object, label: str) -> Method:
    """Our own baselines take the faster road, but not a user's subclass, which may differ."""
    if isinstance(given, Method) and type(given).__module__.startswith("cllib."):
        return given
    if isinstance(given, type):
        first = next(iter(inspect.signature(given).parameters.values()), None)
        if first is None or (first.name != "seed" and first.default is not first.empty):
            raise UsageError(f"{label!r} is a class: pass {given.__name__}(), with the brackets")
    elif not isinstance(given, Estimator) and (not callable(given) or hasattr(given, "forward")):
        raise UsageError(
            f"{label!r} is no method. It needs partial_fit and predict, or to be a function of the "
            "seed that returns such an object. Wrap a PyTorch model in cllib.TorchMethod."
        )
    return Custom(_Recipe(given, label, {}))


class _Recipe:
    """An unfitted object or a function of the seed, with the settings that tuning chose."""

    def __init__(self, given: object, label: str, changes: Mapping[str, object]) -> None:
        self.given, self.label, self.changes = given, label, changes
        self._last: object = None

    def make(self, seed: int) -> Estimator:
        if isinstance(self.given, Estimator) and not isinstance(self.given, type):
            return self._copied(self.given)
        assert callable(self.given)
        learner = self.given(seed, **self.changes)
        if not isinstance(learner, Estimator):
            kind = type(learner).__name__
            raise UsageError(f"{self.label!r} returned a {kind}, without partial_fit and predict")
        state = learner.model if isinstance(learner, TorchMethod) else learner
        if state is self._last:
            raise UsageError(f"{self.label!r} must make a new {type(state).__name__} for each seed")
        self._last = state
        return learner

    def _copied(self, unfitted: Estimator) -> Estimator:
        if isinstance(unfitted, Method) and self.changes:
            return unfitted.changed(**self.changes)
        learner = copy.deepcopy(unfitted)
        if not self.changes:
            return learner
        if not hasattr(learner, "set_params"):
            raise UsageError(
                f"to tune {self.label!r}, give it set_params, or pass a function of the seed and "
                f"of {', '.join(self.changes)}"
            )
        learner.set_params(**self.changes)
        return learner

    @cached_property
    def identity(self) -> tuple[str, list[ModuleType]]:
        try:
            return fingerprint((self.given, dict(self.changes)))
        except (TypeError, AttributeError, ValueError, pickle.PickleError) as error:
            raise UsageError(
                f"{self.label!r} uses something that cannot be saved ({error}), so it can run only "
                "without store=, jobs= and scheduler="
            ) from error

    def __reduce__(self) -> tuple:
        """A worker gets the code that this process has loaded, and not what the files say now."""
        key, modules = self.identity
        already = cloudpickle.list_registry_pickle_by_value()
        modules = [module for module in modules if module.__name__ not in already]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return _unpack, (cloudpickle.dumps((self.given, self.label, self.changes)), key)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _unpack(data: bytes, key: str) -> _Recipe:
    recipe = _Recipe(*pickle.loads(data))
    recipe.identity = key, []
    return recipe


class OnArrays(Method):
    """A method that is met only through `partial_fit` and `predict`."""

    runs_on_gpu = False  # it gets arrays, and may move them where it likes
    takes_rows_as_given = True

    def make(self, seed: int) -> Estimator:
        raise NotImplementedError

    def start(self, layout: Layout, seeds: Sequence[int], device: torch.device) -> None:
        self.learner_ = self.make(seeds[0])
        self.labels_ = np.arange(layout.classes)
        parameters = inspect.signature(self.learner_.partial_fit).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self.options_ = {"classes": self.labels_} if "classes" in parameters or takes_any else {}

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        first = x[0].mean()  # it shows no loss, so the opening checks only the stream
        self.learner_.partial_fit(x.numpy(), y.numpy(), **self.options_)
        return first

    def scores(self, x: Tensor) -> Tensor:
        predicted = np.asarray(self.learner_.predict(x.numpy()))
        if predicted.shape not in ((len(x),), (len(x), 1)):
            raise UsageError(
                f"{type(self.learner_).__name__}.predict must return one label for each row, but "
                f"gave the shape {predicted.shape} for {len(x)} rows"
            )
        return torch.from_numpy(predicted.reshape(-1, 1) == self.labels_).float()

    def is_given_boundaries(self) -> bool:
        return hasattr(self.learner_, "end_task")

    def boundary(self, feed: Feed, visit: int) -> None:
        if end_task := getattr(self.learner_, "end_task", None):
            wanted = [
                parameter
                for parameter in inspect.signature(end_task).parameters.values()
                if parameter.default is parameter.empty
                and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            ]
            rows_and_labels = feed.recall(visit)[: len(wanted)] if wanted else ()
            end_task(*(part.numpy() for part in rows_and_labels))

    def size(self) -> int:
        return state_bytes(self.learner_)

    def state_dict(self) -> State:
        token = uuid.uuid4().hex
        _paused.clear()
        _paused[token] = self.learner_
        try:
            learner = cloudpickle.dumps(self.learner_)
        except TypeError, RuntimeError, pickle.PickleError:
            learner = None  # it can carry on in this process, but not after a crash
        return {"token": token, "learner": learner, "random": pickle.dumps(global_random_state())}

    def load_state_dict(self, state: State) -> None:
        if state["token"] in _paused:
            self.learner_ = _paused.pop(state["token"])
        elif state["learner"] is None:
            raise CannotResume(f"a {type(self.learner_).__name__} cannot be pickled")
        else:
            self.learner_ = pickle.loads(state["learner"])
        set_global_random_state(pickle.loads(state["random"]))


class Custom(OnArrays):
    """The store knows it by a digest of its code and of all that the code refers to."""

    name = "custom"

    def __init__(self, recipe: _Recipe) -> None:
        self._recipe = recipe

    def make(self, seed: int) -> Estimator:
        return self._recipe.make(seed)

    def check(self, layout: Layout) -> None:
        """Nothing of the user's is built but for a run."""

    def help(self) -> str:
        given = self._recipe.given
        return given.help() if isinstance(given, Method) else ""

    def parameters(self) -> Settings:
        return dict(self._recipe.changes)

    def settings(self) -> Settings:
        return {"name": self.name, "code": self._recipe.identity[0]}

    def changed(self, **changes: object) -> Self:
        recipe = self._recipe
        if changes:
            recipe = _Recipe(recipe.given, recipe.label, {**recipe.changes, **changes})
        return type(self)(recipe)

    def miniature(self) -> Method:
        return SGD().miniature()  # which checks the loop and the stream

    def __repr__(self) -> str:
        return repr(self._recipe.given)
