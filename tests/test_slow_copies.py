import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from cllib.book.chapters.control import PolicyGradient
from cllib.book.chapters.kappel_baseline import SETUP, most_undone
from cllib.book.chapters.slow_copies import COPIES, KINDS, CopiedAgent, SlowCopies, spans
from cllib.ideas.cascade import Cascade
from cllib.runs.worker import advance


def test_the_copies_of_a_weight_that_climbs():
    layer = torch.nn.Linear(1, 1, bias=False).double()
    layer.weight.data.zero_()
    copies = SlowCopies(layer.parameters(), coupling=0.5)
    average = AveragedModel(layer, multi_avg_fn=get_ema_multi_avg_fn(1 - 1 / spans(0.5)[1]))
    average.update_parameters(layer)
    for step in range(1, 101):
        layer.weight.data.fill_(step)
        copies.update()
        average.update_parameters(layer)

    found = []
    for copy in range(COPIES):
        with copies.lend(copy):
            found.append(layer.weight.item())
        assert layer.weight.item() == 100
    levels, averages, (mean,) = ([found[copy] for copy in kind] for kind in KINDS.values())
    assert mean == pytest.approx(50.5)
    assert averages[1] == pytest.approx(average.module.weight.item())
    assert levels == sorted(levels, reverse=True) and 80 < levels[0] < 100


def test_an_agent_with_copies_trains_as_one_without():
    settings = {"hidden": 8, "episodes": 2, "horizon": 12, "batch": 8, "test_every": 1, "tests": 1}
    plain, copied = (
        advance(kind(**settings), [0]).arrays for kind in (PolicyGradient, CopiedAgent)
    )
    assert_array_equal(copied["weights"], plain["weights"])
    decayed = advance(CopiedAgent(**settings, period=1), [0]).arrays
    assert_allclose(decayed["testing"][:, 0], plain["testing"][:, 0])
    assert not np.allclose(decayed["weights"], plain["weights"])


@pytest.mark.parametrize("ratio", [2, 30])
def test_the_penalty_undoes_no_more_than_its_bound_and_nearly_that(ratio):
    weights = torch.zeros(5000, dtype=torch.float64, requires_grad=True)
    cascade = Cascade(torch.optim.SGD([weights], SETUP.method.lr), 13, 0.5, ratio, pull="penalty")
    cascade.reset()
    weights.data += 1
    for _ in range(500):
        cascade.zero_grad()
        cascade.loss(torch.tensor(0.0), c=1).backward()
        cascade.step()
    bound = most_undone(SETUP.method.lr, weights=5000, steps=500, ratio=ratio)
    assert 0.9 * bound < 1 - weights[0].item() <= 1.03 * bound  # the integrator is within 3%
