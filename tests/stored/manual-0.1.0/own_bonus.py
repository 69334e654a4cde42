import jax.numpy as jnp
import numpy as np

import outrider
from outrider.parts import PPO, Bonus, Measure, OnPolicy, Rewards


class Rarity(Measure):
    """Pays for a discrete state, the less the more often it has been reached."""

    power: float = 0.5

    def init(self, setup):
        return np.zeros(setup.spec.observations[0].counts[0], np.float32)

    def score(self, visits, rollout):
        reached = rollout.outcome.observation["observation"]  # [time, copies]
        visits = jnp.asarray(visits).at[reached].add(1)
        return visits, visits[reached] ** -self.power


agent = OnPolicy(PPO(), Rewards(bonuses=(Bonus(Rarity(), weight=0.1),)))
lake = {"env_kwargs": {"is_slippery": False}, "target_return": 0.9}
assert outrider.solve("FrozenLake8x8-v1", method=agent, steps=200_000, **lake).solved
