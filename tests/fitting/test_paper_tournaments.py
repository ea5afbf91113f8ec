"""Rank-based tournament selection in the paper's method."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eadrm_dist.fitting.paper.evolution import compute_winner_ranks, get_key_index, make_sort_key, partition_at_ranks


@pytest.mark.parametrize(("population_size", "tournament_size"), [(9, 1), (9, 3), (12, 7), (5, 5)])
def test_winners_are_distributed_as_in_all_possible_tournaments(population_size, tournament_size):
    expected = [min(participants) for participants in itertools.combinations(range(population_size), tournament_size)]
    quantiles = (np.arange(len(expected)) + 0.5) / len(expected)
    assert compute_winner_ranks(quantiles, population_size, tournament_size).tolist() == expected


def test_the_fittest_wins_a_tournament_larger_than_the_population():
    assert compute_winner_ranks(np.array([0.0, 0.999]), 10, 300).tolist() == [0, 0]


@given(st.lists(st.floats(0, 2.0**100, width=32), min_size=1, max_size=60), st.lists(st.integers(0, 59), min_size=1))
def test_partitioning_agrees_with_a_full_sort_at_the_requested_ranks(losses, requested_ranks):
    ranks = np.sort(np.array(requested_ranks) % len(losses))
    unused_key = 0  # beyond the keys to partition
    keys = np.array([*(make_sort_key(loss, index) for index, loss in enumerate(losses)), unused_key])
    partition_at_ranks(keys, len(losses), ranks)
    assert get_key_index(keys[ranks]).tolist() == np.argsort(losses, kind="stable")[ranks].tolist()
