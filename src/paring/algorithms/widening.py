"""Buying back accuracy with time: which layers to leave in float, and which channel factors to pay for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Choice:
    """One way to run the network, and what is predicted of it."""

    in_float: Flags
    """Whether each layer computes in float."""
    with_factors: Flags
    """Whether each group has its factors, of the groups of tensors whose factors cost time."""
    damage: float
    time: float


@dataclass(frozen=True)
class Network:
    """What is known of L layers, of the T tensors that they round, and of G groups of those whose factors cost time."""

    rounds: Flags
    """[L, T]: the tensor is rounded as long as this layer runs on integers."""
    touches: Flags
    """[L, T]: the layer reads or writes the tensor, which must be converted if the layer computes in float."""
    members: Flags
    """[G, T]: the tensor belongs to the group."""
    integer_time: Values
    float_time: Values
    """[L] each."""
    conversion_time: Values
    """[T]"""
    factor_time: Values
    """[G]"""
    tensor_damage: Values
    """[T], with its group's factors."""
    factor_gain: Values
    """[G]: how many times as much damage the group's tensors do without factors."""
    weight_damage: Values
    """[L]: the part that goes away when the layer computes in float, with wider weights."""

    def predict(self, in_float: Flags, with_factors: Flags) -> tuple[Values, Values]:
        """Return the damage and the time of several choices, given as [choices, L] and [choices, G]."""
        rounded = (~in_float).astype(float) @ self.rounds > 0
        converted = rounded & (in_float.astype(float) @ self.touches > 0)
        worsened = 1 + (~with_factors * (self.factor_gain - 1)) @ self.members
        damage = (rounded * worsened) @ self.tensor_damage + ~in_float @ self.weight_damage
        multiplies = with_factors & (rounded.astype(float) @ self.members.T > 0)
        time = np.where(in_float, self.float_time, self.integer_time).sum(1)
        return damage, time + converted @ self.conversion_time + multiplies @ self.factor_time

    def choice(self, in_float: Flags, with_factors: Flags) -> Choice:
        """Return one choice, with its predicted damage and time."""
        damage, time = self.predict(in_float[None], with_factors[None])
        return Choice(in_float, with_factors, float(damage[0]), float(time[0]))

    def steps_from(self, now: Choice) -> tuple[Flags, Flags]:
        """Return the choices that are one step wider.

        A step leaves one tensor in float, with all the layers that round it; or all the layers up to some place, which
        adds just one conversion; or it gives one group its factors.
        """
        layers, groups = len(now.in_float), len(now.with_factors)
        floating = np.unique(np.concatenate([self.rounds.T, np.tri(layers, dtype=bool)]) | now.in_float, axis=0)
        floating = floating[(floating != now.in_float).any(1)]
        factoring = (np.eye(groups, dtype=bool) | now.with_factors)[~now.with_factors]
        in_float = np.concatenate([floating, np.tile(now.in_float, (len(factoring), 1))])
        return in_float, np.concatenate([np.tile(now.with_factors, (len(floating), 1)), factoring])


def _wider_choices(network: Network, start: Choice, most_damage: float) -> Iterator[Choice]:
    """Yield `start`, and then ever wider choices, up to the one with every layer in float.

    Steps that save time come first, the one that saves most for each layer leading. After those, each step is the one
    that removes the most damage for the time that it adds. That may be far more than is needed, so the fastest step
    that would be enough is yielded too.
    """
    now = start
    yield now
    while not now.in_float.all():
        in_float, with_factors = network.steps_from(now)
        damage, time = network.predict(in_float, with_factors)
        added = time - now.time
        if added.min() < 0:
            best = int((added / np.maximum(in_float.sum(1) - now.in_float.sum(), 1)).argmin())
        else:
            best = int(((now.damage - damage + 1e-12) / (added + 1e-9 * now.time + 1e-30)).argmax())
        enough = int(np.where(damage <= most_damage, time, np.inf).argmin())
        for index in (enough, best):
            now = Choice(in_float[index], with_factors[index], float(damage[index]), float(time[index]))
            yield now


def fastest_within(network: Network, start: Choice, most_damage: float) -> Choice:
    """Return the fastest choice found, from `start` on, that does at most this damage, or else all layers in float."""
    choices = list(_wider_choices(network, start, most_damage))
    close = (choice for choice in choices if choice.damage <= most_damage)
    return min(close, key=lambda choice: choice.time, default=choices[-1])
