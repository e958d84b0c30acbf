from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.core.control.states import NodeState
from stallscope.core.errors import InputError
from stallscope.schedulers.diloco.forecast import Forecast
from stallscope.schedulers.diloco.lineage import Version, shares, successor
from stallscope.schedulers.diloco.policy import Learner, Policy, Reason, Weights, decide, in_round, score, step_worth

pressures = st.none() | st.floats(0, 1)
awake = st.sampled_from([state for state in NodeState if state is not NodeState.ABOUT_TO_SLEEP])
learners = st.builds(
    Learner,
    st.floats(0, 600),
    st.floats(-1, 1),
    st.floats(0, 4000),
    pressures,
    pressures,
    pressures,
    st.floats(0, 1),
    awake,
)
kinds = st.sampled_from(["forecast", "workload", "gate", "fixed"])
BUSY = Learner(200, network=1, serving=1, overlap=1)


@given(kinds, st.lists(learners, min_size=1, max_size=3), st.floats(-5, 5))
def test_merges_keep_to_the_corridor(kind, group, threshold):
    reason = decide(Policy(kind=kind, h_min=128, h_max=512, threshold=threshold), group)
    gaps = [learner.gap for learner in group]
    if min(gaps) < 128:
        assert reason is None
    elif (min(gaps) if kind == "fixed" else max(gaps)) >= 512:
        assert reason in (Reason.H_MAX, Reason.PERIOD)


def gaps_of(**keys):
    policy = Policy(h_min=2, h_max=9, **keys)
    return tuple(in_round(policy, Version(0, round, (0,))).most for round in range(len(policy.gaps)))


@given(st.lists(st.integers(2, 9), min_size=1, max_size=12).map(tuple), st.integers(0, 99))
def test_random_gaps_match_the_budget_inside_the_corridor(gaps, seed):
    drawn = gaps_of(kind="random", gaps=gaps, seed=seed)
    assert sum(drawn) == sum(gaps)
    assert 2 <= min(drawn) <= max(drawn) <= 9
    assert gaps_of(kind="listed", gaps=gaps) == gaps


def test_all_matched_gaps_are_as_likely():
    drawn = Counter(gaps_of(kind="random", gaps=(2, 2, 4), seed=seed) for seed in range(1200))
    assert len(drawn) == 6
    assert max(drawn.values()) < 1.3 * min(drawn.values())


def test_the_score_weighs_progress_against_pressure():
    learner = Learner(256, loss_drop=0.01, stale_s=900, network=0.2, serving=0.4, storage=7)
    assert score(Policy(), learner) == pytest.approx(0.1 + 0.25 + 0.125 - 0.1 - 0.3 - 0.25)


def test_the_mean_decides_but_a_burst_anywhere_counts_in_full():
    group = [Learner(500), Learner(500), Learner(500, serving=1, overlap=1)]
    assert decide(Policy(kind="workload"), group) is Reason.SCORE
    assert decide(Policy(), group) is None


def test_a_starved_learner_outweighs_pressure_and_warming_up():
    woken = Learner(200, state=NodeState.WARMING_UP)
    assert decide(Policy(), [Learner(200), woken]) is None
    assert decide(Policy(), [BUSY, msgspec.structs.replace(woken, stale_s=1800)]) is Reason.STARVED


def test_a_learner_that_wakes_without_the_weights_is_not_kept_waiting_for_its_own_warm_up():
    assert decide(Policy(), [Learner(200), Learner(None, state=NodeState.WARMING_UP)]) is Reason.SCORE


@pytest.mark.parametrize(
    ("keys", "corridors"),
    [
        ({}, [(4, 512), (20, 512), (128, 512)]),
        ({"h_max": 10}, [(4, 10), (10, 10), (10, 10)]),
        ({"h_min": 30}, [(30, 512)] * 3),
        ({"kind": "fixed"}, [(4, 4), (20, 20), (128, 128)]),
    ],
)
def test_h_min_grows_with_the_run_unless_it_is_given(keys, corridors):
    found = [in_round(Policy(**keys), Version(0, 1, (2 * steps, 0))) for steps in (0, 2000, 10**6)]
    assert [(policy.least, policy.most) for policy in found] == corridors


def test_only_unmerged_work_makes_a_sleep_a_reason():
    assert decide(Policy(), [BUSY, Learner(1, state=NodeState.ABOUT_TO_SLEEP)]) is Reason.SLEEP
    assert decide(Policy(), [BUSY, Learner(0, state=NodeState.ABOUT_TO_SLEEP)]) is None


def test_a_slowed_learner_keeps_an_eighth_of_its_steps():
    assert [step_worth(slowdown) for slowdown in (None, 0.5, 3, 100)] == [1, 1, 3, 8]


@pytest.mark.parametrize(
    "keys",
    [
        {"h_min": 0},
        {"kind": "random"},
        {"kind": "listed", "gaps": (5,)},
        {"h_min": 6, "h_max": 5},
        {"h_max": 0},
        {"alpha": 0},
        {"weights": Weights(tokens=float("nan"))},
    ],
)
def test_impossible_policies_are_refused(keys):
    with pytest.raises(InputError):
        Policy(**keys)


def test_the_forecast_follows_a_burst_and_fades_after_it():
    forecast = Forecast(0.5)
    overlaps = [forecast.observe(pressure) for pressure in [0] * 10 + [0.6] * 10 + [0] * 3]
    assert (overlaps[9], overlaps[19]) == (0, 1)
    assert overlaps[20:] == pytest.approx([0.5, 0.25, 0.125], rel=0.02)


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=4))
def test_no_merged_work_is_dropped(counts):
    versions = [Version(id, 0, merged) for id, merged in enumerate(counts)]
    parts = shares(versions)
    assert sum(parts.values()) == pytest.approx(1)
    kept = [versions[id] for id, part in parts.items() if part > 0]
    assert all(any(version.merged == head.merged or version.behind(head) for head in kept) for version in versions)
    assert all(version.behind(successor(9, versions, {0: 1})) for version in versions)
