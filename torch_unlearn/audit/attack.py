"""The membership attack: a coin decides whether a person is in the dataset, and likelihood ratios guess the coin.

Groups are fixed before the coins are tossed, so members and non-members are equally hard. Selection is run again
on every simulated dataset, so whatever it gives away is there to be found.

1. A core is selected from the surviving data, at the run's budget. Half of its people are the group `core` and half the
   group `erased`. Half of the other people are the group `never_used`. A group has 10,000 people at most.
2. A random half of each group is left out of the dataset, with all of their examples. These are the non-members.
3. A core is selected from that dataset and a model trained: the stage `before`. The members of `erased` are erased:
   `after`. A new core is selected and trained on: `reselected`. The `never_used` group gets a run of its own. For the
   stage `certain`, the group `core` skips selection, so that every member is trained on.
4. Each reference model goes through `before` and `after` with other halves left out. An example's margins with and
   without its owner give two Gaussians, and so a likelihood ratio. A person's score is the sum of their logarithms.

Intervals are at 95%, and count a person once a round. That of the AUC uses DeLong's variance, and needs 20 people on
each side. That of a true-positive rate needs 368 non-members at 1% false positives, and 3,688 at 0.1%.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.audit.lab import Lab, People, Positions
from torch_unlearn.audit.statistics import Scores, summarize

# A class that is missing from a core scores −10,000, which would swamp every variance.
_LARGEST_MARGIN = 100.0
# The group's variance counts as this many more observations of each example's own.
_PRIOR = 8


def margins(scores: Tensor, labels: NDArray[np.int64]) -> Scores:
    """By how much the true class leads the best other one. This suits logits and regression scores alike."""
    index = torch.from_numpy(labels)[:, None]
    scores = scores.double()
    lead = scores.gather(1, index)[:, 0] - scores.scatter(1, index, -torch.inf).amax(1)
    return lead.clamp(-_LARGEST_MARGIN, _LARGEST_MARGIN).numpy()


def _moments(references: Scores, chosen: NDArray[np.bool_]) -> tuple[Scores, Scores, Scores]:
    """Each example's mean over the chosen references, its variance, and the variance of that mean."""
    count = chosen.sum(0)
    mean = (references * chosen).sum(0) / count
    squares = ((references - mean) ** 2 * chosen).sum(0)
    pooled = max(squares.sum() / (count - 1).sum(), 1e-12)
    variance = (squares + _PRIOR * pooled) / (count - 1 + _PRIOR)
    return mean, variance, variance / count


def likelihood_ratio(observed: Scores, references: Scores, inside: NDArray[np.bool_]) -> Scores:
    """log p(margin | member) − log p(margin | non-member) for each example, under two Gaussians of its own.

    Args:
        observed: The margins that the attacked model gives a group of examples.
        references: The (models, examples) margins that the reference models give them.
        inside: Which reference model's data held which example. Each is in two or more, and out of two or more.
    """
    if not len(observed):
        return observed
    mean_in, variance_in, error_in = _moments(references, inside)
    mean_out, variance_out, error_out = _moments(references, ~inside)
    # A few references measure an example's own gap badly, so it is drawn to the group's as far as it is noise.
    gap = mean_in - mean_out
    trust = max(0.0, 1 - (error_in + error_out).mean() / max(gap.var(), 1e-12))
    excess = (1 - trust) * (gap - gap.mean()) / (error_in + error_out)
    mean_in, mean_out = mean_in - excess * error_in, mean_out + excess * error_out
    return _log_density(observed, mean_in, variance_in) - _log_density(observed, mean_out, variance_out)


def _log_density(value: Scores, mean: Scores, variance: Scores) -> Scores:
    """The log density of a Gaussian, up to a constant."""
    return -((value - mean) ** 2 / variance + np.log(variance)) / 2


GROUPS = ("core", "erased", "never_used")
STAGES = ("before", "after", "reselected")
FEWEST_REFERENCES = 4
_LARGEST_GROUP = 10_000

Coins = NDArray[np.bool_]


def measure_membership(lab: Lab, references: int, rounds: int, random: np.random.Generator) -> dict[str, Any]:
    """The attack's success on each group of people at each stage, pooled over independent rounds.

    `selected` is the share of a group's members of whom the sampler picked anything in the simulated runs. The core
    has one more stage, `certain`, which skips selection: the non-members are held out of the core, and every member is
    trained on.
    """
    guesses: dict[str, dict[str, list[Scores]]] = {group: defaultdict(list) for group in GROUPS}
    truth: dict[str, list[Coins]] = defaultdict(list)
    selected: dict[str, list[Coins]] = defaultdict(list)
    with lab.progress_bar("Membership attack", rounds * (references + 2)) as bar:
        for _ in range(rounds):
            for group, coins, picked, by_stage in _play_round(lab, references, random, bar.update):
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


def _draw_groups(lab: Lab, random: np.random.Generator) -> list[People]:
    """Two halves of the core's people, and at most half of the rest, so that a simulated run can fill its budget."""
    core = random.permutation(lab.people_in(lab.fresh_core))
    rest = random.permutation(lab.people_outside(lab.fresh_core))
    return [group[:_LARGEST_GROUP] for group in (*np.array_split(core, 2), rest[: len(rest) // 2])]


def _list_examples(lab: Lab, players: People) -> tuple[Positions, NDArray[np.int64]]:
    """The players' examples, player by player, and for each example the index of its owner in `players`."""
    examples, order = lab.examples_of(players), np.argsort(players)
    player_of = order[np.searchsorted(players[order], lab.owners[examples])]
    by_player = np.argsort(player_of, kind="stable")
    return examples[by_player], player_of[by_player]


def _play_round(
    lab: Lab, references: int, random: np.random.Generator, advance: Callable[[], object]
) -> Iterator[tuple[str, Coins, Coins, dict[str, Scores]]]:
    """For each group: the coins, who was selected, and the attacker's score for each person at each stage."""
    groups = _draw_groups(lab, random)
    players = np.concatenate(groups)
    examples, player_of = _list_examples(lab, players)
    group_of = np.repeat(GROUPS, [len(group) for group in groups])
    asks, unused = group_of != "core", group_of == "never_used"
    simulate = partial(_simulate, lab, players, examples, advance)
    inside = random.permuted(np.tile(np.arange(references)[:, None] % 2 == 0, len(players)), axis=0)
    before, after = np.stack([simulate(coins, asks, reselect=False)[1] for coins in inside], 1)
    coins = np.concatenate([random.permutation(len(group)) % 2 == 0 for group in groups])
    of_core = simulate(coins, asks, reselect=True)
    # With people of the core missing, some never-used ones would take their places. So these get a run of their own.
    of_unused = simulate(coins | ~unused, unused, reselect=True)
    lab.simulation.train(np.setdiff1d(lab.fresh_core, lab.examples_of(players[~coins & ~asks])))
    certain = _measure_margins(lab, examples)
    for group, (core, observed) in zip(GROUPS, (of_core, of_core, of_unused), strict=True):
        in_group = group_of == group
        theirs = in_group[player_of]
        stages = list(zip(STAGES, observed, (before, after, after), strict=True))
        stages += [("certain", certain, before)] if group == "core" else []
        guesses = {}
        for stage, seen, calibration in stages:
            ratios = likelihood_ratio(seen[theirs], calibration[:, theirs], inside[:, player_of[theirs]])
            # A person's examples share one coin, so their log-likelihood ratios add up.
            guesses[stage] = np.bincount(player_of[theirs], ratios, len(players))[in_group].astype(np.float64)
        yield group, coins[in_group], np.isin(players[in_group], lab.people_in(core)), guesses


def _simulate(
    lab: Lab,
    players: People,
    examples: Positions,
    advance: Callable[[], object],
    present: Coins,
    asks: Coins,
    reselect: bool,
) -> tuple[Positions, list[Scores]]:
    """Select and train with the players who are present, erase those who ask, and perhaps reselect.

    Returns:
        The first core, and the margins of `examples` at each stage.
    """
    core = lab.select(lab.without(players[~present]))
    lab.simulation.train(core)
    seen = [_measure_margins(lab, examples)]
    lab.simulation.erase(lab.examples_of(players[present & asks]))
    seen.append(_measure_margins(lab, examples))
    if reselect:
        lab.simulation.train(lab.select(lab.without(players[~present | asks])))
        seen.append(_measure_margins(lab, examples))
    advance()
    return core, seen


def _measure_margins(lab: Lab, examples: Positions) -> Scores:
    """The margins that the simulation's present model gives these examples."""
    return margins(lab.simulation.scores(examples), lab.labels[examples])
