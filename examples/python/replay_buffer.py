"""A replay buffer whose actors are killed at random, while a learner samples from it."""

import multiprocessing
import random
from multiprocessing.process import BaseProcess

import numpy as np
import tensord

ACTORS = 3
KILLS = 30
CAPACITY = 100_000
WIDTH = 16


def act(replay: tensord.Table) -> None:
    """A random walk, appended an episode at a time. The reward is the distance that was covered."""
    generator = np.random.default_rng()
    while True:
        path = generator.integers(-9, 10, (generator.integers(2, 200), WIDTH)).cumsum(axis=0)
        rewards = np.abs(np.diff(path, axis=0)).sum(axis=1)
        replay.append({"obs": path[:-1], "next_obs": path[1:], "reward": rewards})


def start_actor(replay: tensord.Table) -> BaseProcess:
    actor = multiprocessing.get_context("fork").Process(target=act, args=(replay,), daemon=True)
    actor.start()
    return actor


def main() -> None:
    with tensord.temporary() as store:
        observation = WIDTH, "float32"
        replay = store.table(
            "replay",
            {"obs": observation, "next_obs": observation, "reward": ((), "float32")},
            capacity=CAPACITY,
        )
        actors = [start_actor(replay) for _ in range(ACTORS)]
        replay.wait(rows=1000)

        sampled = torn = 0
        for _ in range(KILLS):
            for _ in range(random.randrange(1, 100)):
                batch = replay[np.random.randint(len(replay), size=256)]
                distances = np.abs(batch["next_obs"] - batch["obs"]).sum(axis=1)
                sampled += len(distances)
                torn += int((distances != batch["reward"]).sum())
            victim = actors.pop(random.randrange(ACTORS))
            victim.kill()
            victim.join()
            actors.append(start_actor(replay))

        replay.wait(rows=replay.appended + CAPACITY, timeout=60)  # The survivors go on.
        for actor in actors:
            actor.kill()
        print(f"{KILLS} actors killed; {replay.appended} rows appended, {sampled} sampled")
    if torn:
        raise SystemExit(f"{torn} of those were torn")


if __name__ == "__main__":
    main()
