"""The membership game: a coin decides whether an example is in the dataset, and the attacker guesses the coin.

Groups are fixed before the coins are tossed, so members and non-members are equally hard. Selection is run again
on every simulated dataset, so whatever it gives away is there to be found.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.audit.calibration import likelihood_ratio, margins
from torch_unlearn.audit.lab import Lab, Positions
from torch_unlearn.audit.statistics import Scores, summarize

GROUPS = ("core", "erased", "never_used")
STAGES = ("before", "after", "reselected")
FEWEST_REFERENCES = 4
_LARGEST_GROUP = 10_000

Coins = NDArray[np.bool_]


def measure_membership(lab: Lab, references: int, rounds: int, random: np.random.Generator) -> dict[str, Any]:
    """The attack's success on each group at each stage, pooled over independent rounds.

    `selected` is the share of a group's members that the sampler picked in the simulated runs. The core has one more
    stage, `certain`, which skips selection: the non-members are held out of the core, and every member is trained on.
    """
    guesses: dict[str, dict[str, list[Scores]]] = {group: defaultdict(list) for group in GROUPS}
    truth: dict[str, list[Coins]] = defaultdict(list)
    selected: dict[str, list[Coins]] = defaultdict(list)
    for _ in range(rounds):
        for group, coins, picked, by_stage in _play(lab, references, random):
            truth[group].append(coins)
            selected[group].append(picked[coins])
            for stage, guess in by_stage.items():
                guesses[group][stage].append(guess)
    results: dict[str, Any] = {}
    for group in GROUPS:
        coins, picked = np.concatenate(truth[group]), np.concatenate(selected[group])
        results[group] = {"selected": float(picked.mean()) if len(picked) else None}
        for stage, parts in guesses[group].items():
            guess = np.concatenate(parts)
            results[group][stage] = summarize(guess[coins], guess[~coins])
    return results


def _draw_groups(lab: Lab, random: np.random.Generator) -> list[Positions]:
    """Two halves of the core, and at most half of the rest, so that a simulated run can still fill its budget."""
    core, rest = random.permutation(lab.fresh_core), random.permutation(lab.without(lab.fresh_core))
    return [group[:_LARGEST_GROUP] for group in (*np.array_split(core, 2), rest[: len(rest) // 2])]


def _play(
    lab: Lab, references: int, random: np.random.Generator
) -> Iterator[tuple[str, Coins, Coins, dict[str, Scores]]]:
    """For each group: the coins, who was selected, and the attacker's scores at each stage."""
    groups = _draw_groups(lab, random)
    players = np.concatenate(groups)
    group_of = np.repeat(GROUPS, [len(group) for group in groups])
    asks, unused = group_of != "core", group_of == "never_used"
    inside = random.permuted(np.tile(np.arange(references)[:, None] % 2 == 0, len(players)), axis=0)
    known = [_simulate(lab, players, coins, asks, reselect=False)[1] for coins in inside]
    before, after = np.stack(known, 1)
    coins = np.concatenate([random.permutation(len(group)) % 2 == 0 for group in groups])
    of_core = _simulate(lab, players, coins, asks, reselect=True)
    # With core examples missing, some never-used ones would take their places. So these get a run of their own.
    of_unused = _simulate(lab, players, coins | ~unused, unused, reselect=True)
    lab.learner.train(np.setdiff1d(lab.fresh_core, players[~coins & ~asks]))
    certain = margins(lab.learner.scores(players), lab.labels[players])
    for group, (core, observed) in zip(GROUPS, (of_core, of_core, of_unused), strict=True):
        mine = group_of == group
        stages = list(zip(STAGES, observed, (before, after, after), strict=True))
        stages += [("certain", certain, before)] if group == "core" else []
        guesses = {
            stage: likelihood_ratio(seen[mine], calibration[:, mine], inside[:, mine])
            for stage, seen, calibration in stages
        }
        yield group, coins[mine], np.isin(players[mine], core), guesses


def _simulate(
    lab: Lab, players: Positions, present: Coins, asks: Coins, reselect: bool
) -> tuple[Positions, list[Scores]]:
    """Select, train, erase those who ask and perhaps reselect. Return the first core, and the margins at each stage."""
    learner, labels = lab.learner, lab.labels[players]
    core = lab.select(lab.without(players[~present]))
    learner.train(core)
    seen = [margins(learner.scores(players), labels)]
    learner.erase(np.sort(players[present & asks]))
    seen.append(margins(learner.scores(players), labels))
    if reselect:
        learner.train(lab.select(lab.without(players[~present | asks])))
        seen.append(margins(learner.scores(players), labels))
    return core, seen
