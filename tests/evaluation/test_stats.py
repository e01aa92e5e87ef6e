import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from engine.evaluation import stats
from tests.evaluation.simulation import SCENARIOS, coverage


@pytest.mark.parametrize("name", SCENARIOS)
def test_95_percent_intervals_cover_the_true_rate(name):
    assert 93 <= coverage(name, trials=2000) <= 97


@given(st.integers(0, 200), st.integers(0, 200))
def test_zeros_and_ones_give_wilson_and_mcnemar(ones, others):
    if ones + others:
        reference = scipy.stats.binomtest(ones, ones + others)
        rate = stats.rate([[1.0] * ones + [0.0] * others])
        assert (rate.low / 100, rate.high / 100) == pytest.approx(reference.proportion_ci(method="wilson"), abs=1e-9)
        changes = [1.0] * ones + [-1.0] * others + [0.0] * 7
        assert stats.paired_p_value([changes]) == pytest.approx(reference.pvalue)


def test_the_paired_test_on_uneven_differences():
    subsets = [[1, 0.5, -0.25, 0.75, 0, 1], [0.5, -1, 1]]
    weighted = np.array([change / len(changes) for changes in subsets for change in changes])
    reference = scipy.stats.permutation_test([weighted], np.sum, permutation_type="samples")
    assert stats.paired_p_value(subsets) == pytest.approx(reference.pvalue)
    assert stats.paired_p_value([[0.0, 0.0]]) == 1
    large = stats.paired_p_value([[1.0] * 5100 + [-1.0] * 4900])
    assert large == pytest.approx(scipy.stats.binomtest(5100, 10_000).pvalue, abs=0.002)


def test_subsets_weigh_equally_and_few_queries_stay_doubtful():
    assert stats.rate([[1.0] * 90, [0.0] * 10]).value == 50
    ties = stats.rate([[0.5] * 3])
    assert ties.low < 30 and ties.high > 70
    same = stats.difference([[0.0] * 10])
    assert same.low < -10 and same.high > 10


def test_several_answers_to_one_query_count_as_less():
    apart = stats.pooled_rate([[1.0]] * 30 + [[0.0]] * 30)
    together = stats.pooled_rate([[1.0] * 3] * 10 + [[0.0] * 3] * 10)
    assert apart == stats.rate([[1.0, 0.0] * 30])
    assert together == stats.rate([[1.0, 0.0] * 10])


def test_kappa():
    pairs = [("y", "y")] * 20 + [("y", "n")] * 5 + [("n", "y")] * 10 + [("n", "n")] * 15
    assert stats.kappa(pairs) == pytest.approx(0.4)
    assert stats.kappa([("y", "y")]) is None
