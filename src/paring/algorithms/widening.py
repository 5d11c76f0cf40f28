"""Trading a quantized model's speed for accuracy, by leaving layers in float and by rescaling channels.

"Damage" is how far rounding moves a quantized model's outputs from the float model's. The damages of the single
tensors and weights are taken to add up. There are two ways to lower the sum, and both may cost time:

- A layer can compute in float instead of on integers, so that it needs no rounded tensors.
- A group of connected tensors can get "factors". Each channel is then divided by a factor of its own before it is
  rounded, which evens the channels out.

One choice is "wider" than another if it does more of these.
"""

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
    """[L]: each layer's time on integers."""
    float_time: Values
    """[L]: each layer's time in float."""
    conversion_time: Values
    """[T]: the time to convert the tensor between integers and float."""
    factor_time: Values
    """[G]: the time that the group's factors take."""
    tensor_damage: Values
    """[T]: the damage of rounding the tensor, if its group has its factors."""
    factor_gain: Values
    """[G]: how many times as much damage the group's tensors do without factors."""
    weight_damage: Values
    """[L]: the damage that the layer's weight does only on integers. A layer in float gives its weight more bits."""

    def predict(self, in_float: Flags, with_factors: Flags) -> tuple[Values, Values]:
        """Return the damage and the time of several choices, given as [choices, L] and [choices, G]."""
        # A matrix product of flags counts matches, so `> 0` reads as "any". A tensor is rounded if any layer on
        # integers rounds it, and converted if any float layer touches it as well. Both are [choices, T].
        is_rounded = (~in_float).astype(float) @ self.rounds > 0
        is_converted = is_rounded & (in_float.astype(float) @ self.touches > 0)
        # A tensor's damage is multiplied by its group's gain if the group has no factors, and by 1 otherwise.
        damage_multiple = 1 + (~with_factors * (self.factor_gain - 1)) @ self.members
        damage = (is_rounded * damage_multiple) @ self.tensor_damage + ~in_float @ self.weight_damage
        # [choices, G]: a group's factors take time only if any of its tensors is rounded.
        pays_for_factors = with_factors & (is_rounded.astype(float) @ self.members.T > 0)
        time = np.where(in_float, self.float_time, self.integer_time).sum(1)
        return damage, time + is_converted @ self.conversion_time + pays_for_factors @ self.factor_time

    def choice(self, in_float: Flags, with_factors: Flags) -> Choice:
        """Return one choice, with its predicted damage and time."""
        damage, time = self.predict(in_float[None], with_factors[None])
        return Choice(in_float, with_factors, float(damage[0]), float(time[0]))

    def steps_from(self, current: Choice) -> tuple[Flags, Flags]:
        """Return the choices that are one step wider than `current`, as `in_float` [choices, L] and `with_factors`.

        A step does one of three things:

        - It leaves one tensor in float, together with all the layers that round it.
        - It moves all the layers up to some place to float, which adds just one conversion.
        - It gives one group its factors.
        """
        layers = len(current.in_float)
        # `rounds.T` has a row for each step of the first kind, and the triangle has one for each of the second.
        more_in_float = np.unique(
            np.concatenate([self.rounds.T, np.tri(layers, dtype=bool)]) | current.in_float, axis=0
        )
        # Each row of `steps` has the flags of the layers, and then those of the groups. `block_diag` pads the rows
        # that move layers with False for the groups, and the rows that add one group with False for the layers.
        flags = np.append(current.in_float, current.with_factors)
        steps = block_diag(more_in_float, np.eye(len(current.with_factors), dtype=bool)) | flags
        steps = steps[(steps != flags).any(1)]  # drop the steps that change nothing
        return steps[:, :layers], steps[:, layers:]


def fastest_within(network: Network, start: Choice, most_damage: float) -> Choice:
    """Return the fastest choice that does at most `most_damage`, or else the one with every layer in float.

    It tries `start`, and then ever wider choices. As long as some step saves time, it takes the one that saves most for
    each layer that it moves. After that, it takes the step that removes the most damage for the time that it adds. Such
    a step may remove far more damage than is needed, so the fastest step that would be enough is tried too.
    """
    current = start
    tried = [start]
    while not current.in_float.all():
        in_float, with_factors = network.steps_from(current)
        damage, time = network.predict(in_float, with_factors)
        added_time = time - current.time
        if added_time.min() < 0:
            layers_moved = in_float.sum(1) - current.in_float.sum()  # 0 for a step that only adds factors
            best = int((added_time / np.maximum(layers_moved, 1)).argmin())
        else:
            # The tiny terms keep the ratio defined for a step that changes neither the damage nor the time.
            best = int(((current.damage - damage + 1e-12) / (added_time + 1e-9 * current.time + 1e-30)).argmax())
        # If no step is accurate enough, this is simply the first step, which the check after the loop rejects.
        fastest_accurate = int(np.where(damage <= most_damage, time, np.inf).argmin())
        for index in (fastest_accurate, best):  # `best` comes last, so the search goes on from it
            current = Choice(in_float[index], with_factors[index], float(damage[index]), float(time[index]))
            tried.append(current)
    accurate_enough = (choice for choice in tried if choice.damage <= most_damage)
    return min(accurate_enough, key=lambda choice: choice.time, default=current)
