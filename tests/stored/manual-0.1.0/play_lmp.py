import numpy as np
from outrider.skills import play_lmp

rng = np.random.default_rng(0)
pushes = rng.uniform(-0.1, 0.1, (500, 3)).repeat(20, 0)  # someone steers a drone about
episodes = [(x.cumsum(0) - x + rng.uniform(-1, 1, 3), x) for x in np.split(pushes, 250)]
policy = play_lmp(episodes, window=16, updates=1000)

place, goal = np.zeros(3), np.array([0.5, -0.5, 0.3])
policy.reset(seed=0)
for step in range(40):
    place = place + policy(place, goal)
assert np.linalg.norm(place - goal) < 0.3
