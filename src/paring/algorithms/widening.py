"""Buying back accuracy with time: which layers to leave in float, and which channel factors to pay for."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

Flags = NDArray[np.bool_]
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Choice:
    """One way to run the network, and what is predicted of it."""

    in_float: Flags
    """Whether each layer computes in float."""
    with_factors: Flags
    """Whether each group of tensors has its factors. Only the groups whose factors cost time are listed."""
    damage: float
    time: float


@dataclass(frozen=True)
class Network:
    """The times and damages of a network's L layers, of the T tensors that they round, and of G groups of tensors.

    The groups are those whose factors cost time.
    """

    rounds: Flags
    """[L, T]: the tensor is rounded as long as this layer runs on integers."""
    touches: Flags
    """[L, T]: the layer reads or writes the tensor, which must be converted if the layer computes in float."""
    members: Flags
    """[G, T]: the tensor belongs to the group."""
    integer_time: Values
    float_time: Values
    """[L]: each layer's time in float, as `integer_time` is its time on integers."""
    conversion_time: Values
    """[T]: the time to convert the tensor between integers and float."""
    factor_time: Values
    """[G]: the time that the group's factors take."""
    tensor_damage: Values
    """[T]: the damage of rounding the tensor, if its group has its factors."""
    factor_gain: Values
    """[G]: how many times as much damage the group's tensors do without factors."""
    weight_damage: Values
    """[L]: the damage from the layer's weight that goes away when it computes in float, where the weight has more bits.
    """

    def predict(self, in_float: Flags, with_factors: Flags) -> tuple[Values, Values]:
        """Return the damage and the time of several choices, given as [choices, L] and [choices, G]."""
        # `rounded`, `converted` and `worsened` are [choices, T]. A product of flags is above 0 where any pair is set.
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
        """Return the choices that are one step wider than `now`, as `in_float` [choices, L] and `with_factors`.

        A step does one of three things:

        - It leaves one tensor in float, together with all the layers that round it.
        - It moves all the layers up to some place to float, which adds just one conversion.
        - It gives one group its factors.
        """
        layers = len(now.in_float)
        more_in_float = np.unique(np.concatenate([self.rounds.T, np.tri(layers, dtype=bool)]) | now.in_float, axis=0)
        # Each row of `steps` has the flags of the layers, and then those of the groups.
        flags = np.append(now.in_float, now.with_factors)
        steps = block_diag(more_in_float, np.eye(len(now.with_factors), dtype=bool)) | flags
        steps = steps[(steps != flags).any(1)]
        return steps[:, :layers], steps[:, layers:]


def fastest_within(network: Network, start: Choice, most_damage: float) -> Choice:
    """Return the fastest choice that does at most `most_damage`, or else the one with every layer in float.

    It tries `start`, and then ever wider choices. As long as some step saves time, it takes the one that saves most for
    each layer that it moves. After that, it takes the step that removes the most damage for the time that it adds. Such
    a step may remove far more damage than is needed, so the fastest step that would be enough is tried too.
    """
    now = start
    tried = [start]
    while not now.in_float.all():
        in_float, with_factors = network.steps_from(now)
        damage, time = network.predict(in_float, with_factors)
        added_time = time - now.time
        if added_time.min() < 0:
            best = int((added_time / np.maximum(in_float.sum(1) - now.in_float.sum(), 1)).argmin())
        else:
            best = int(((now.damage - damage + 1e-12) / (added_time + 1e-9 * now.time + 1e-30)).argmax())
        enough = int(np.where(damage <= most_damage, time, np.inf).argmin())
        for index in (enough, best):  # `best` comes last, so the search goes on from it
            now = Choice(in_float[index], with_factors[index], float(damage[index]), float(time[index]))
            tried.append(now)
    accurate_enough = (choice for choice in tried if choice.damage <= most_damage)
    return min(accurate_enough, key=lambda choice: choice.time, default=now)
