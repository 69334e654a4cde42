import gymnasium
from gymnasium import spaces

import outrider


class Ladder(gymnasium.Env):
    """One of four actions climbs a rung, and the others fall off. Only the top pays."""

    observation_space, action_space = spaces.Discrete(21), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # draw from self.np_random, so that episodes repeat
        self.rung = 0
        return self.rung, {}

    def step(self, action):
        self.rung = self.rung + 1 if action == self.rung**2 // 3 % 4 else 0
        top = self.rung == 20
        return self.rung, float(top), top, False, {"is_success": top}


assert outrider.solve(Ladder, episode_limit=40, target_success=0.9, seconds=120).solved
