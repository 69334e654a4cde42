import gymnasium
import numpy as np
from outrider.skills import hype


class Yard(gymnasium.Env):
    """A walker pushes a crate, and a bird flies about."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3, 2))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.places = self.np_random.integers(6, size=(3, 2)).astype(np.float32)
        return self.places.copy(), {}

    def step(self, action):
        move = [(1, 0), (0, 1), (-1, 0), (0, -1)][action]
        self.places[0] += move
        pushed = (self.places[0] == self.places[1]).all()
        self.places[1] += pushed * np.array(move)
        self.places[2] += self.np_random.integers(-1, 2, 2)
        return self.places.copy(), float(pushed), False, False, {}


chain = hype(
    lambda: gymnasium.wrappers.TimeLimit(Yard(), 100),
    objects=lambda places, info: dict(zip(["walker", "crate", "bird"], places, strict=True)),
)
assert [link[:2] for link in chain.links] == [("actions", "walker"), ("walker", "crate")]
assert chain.uncontrolled == ["bird"]
