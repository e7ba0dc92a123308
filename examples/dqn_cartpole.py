"""DQN on CartPole, in numpy. Actors and learner are separate processes that share nothing but a daemon.

    tfstream serve &
    python examples/dqn_cartpole.py

Steps go to the learner in one stream, and weights come back in another. Each side waits for the other, so neither a
slow machine nor a restart of the daemon changes how much is learnt from each step.
"""

import argparse
import multiprocessing
import os
import time
from itertools import pairwise

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are too small to share out

import gymnasium
import numpy as np

import tfstream
from tfstream.adapters.gymnasium import Record

ACTORS, STEPS = 2, 250  # in a round, each actor takes so many steps,
UPDATES, BATCH = 64, 128  # and the learner makes so many updates
GAMMA, N_STEP = 0.99, 16
SCALE = np.float32([1, 1, 0.1, 1])  # of an observation


def forward(layers, observations):
    """The input of each layer, and last the actions' values. A layer's last row is its bias."""
    values = [observations / SCALE]
    for layer in layers:
        out = values[-1] @ layer[:-1] + layer[-1]
        values.append(out if layer is layers[-1] else np.maximum(out, 0))
    return values


def update(layers, moments, rate, observations, actions, targets):
    """One step of Adam on the Huber loss."""
    *inputs, values = forward(layers, observations)
    slope = np.eye(2, dtype=np.float32)[actions] * np.clip(values - targets[:, None], -0.1, 0.1)
    for layer, (mean, square), given in reversed(list(zip(layers, moments, inputs, strict=True))):
        gradient = np.vstack([given.T @ slope, slope.sum(axis=0)])
        slope = (slope @ layer[:-1].T) * (given > 0)
        mean += 0.1 * (gradient - mean)
        square += 0.01 * (gradient**2 + 1e-12 - square)
        layer -= rate * mean / np.sqrt(square)


def act(options, seed):
    random = np.random.default_rng(seed)
    producer = tfstream.Producer(options.ingest, options.stream)
    with producer, Record(gymnasium.make("CartPole-v1"), producer) as env:
        observation, _ = env.reset(seed=seed)
        for policy in tfstream.Reader(options.reader, f"{options.stream}-policy", batch_size=1, stop=options.rounds):
            layers = [column[0] for column in policy["layers"]]
            for explores in random.random(STEPS) < policy["epsilon"][0]:
                action = random.integers(2) if explores else forward(layers, observation)[-1].argmax()
                observation, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    observation, _ = env.reset()


def learn(options):
    random = np.random.default_rng(options.seed)
    shapes = [(n + 1, m) for n, m in pairwise([4, 64, 64, 2])]
    layers = [random.normal(0, 0.5 * shape[0] ** -0.5, shape).astype(np.float32) for shape in shapes]
    moments = [np.zeros((2, *shape), np.float32) for shape in shapes]
    replay = tfstream.Replay(
        options.reader,
        options.stream,
        batch_size=UPDATES * BATCH,
        window=N_STEP + 1,
        pad=True,
        max_ratio=UPDATES * BATCH / (ACTORS * STEPS),
        fields=["observation", "action", "reward", "is_terminal"],
        seed=options.seed,
    )
    with tfstream.Producer(options.ingest, f"{options.stream}-policy") as policies:
        for number in range(options.rounds):
            policies.send({"layers": tuple(layers), "epsilon": max(0.02, 1 - number / 20)})
            batch = replay.sample()
            # The targets stay fixed through the round, which is what a target network is for.
            returns, discounts, steps = tfstream.n_step_returns(batch, GAMMA)
            later = batch["observation"][np.arange(len(steps)), steps]
            targets = np.float32((1 - GAMMA) * returns + discounts * forward(layers, later)[-1].max(axis=1))
            rate = 0.001 * (1 - number / options.rounds)
            for rows in np.array_split(np.flatnonzero(steps), UPDATES):
                update(layers, moments, rate, batch["observation"][rows, 0], batch["action"][rows, 0], targets[rows])
            if number % 5 == 4:
                report(options, number + 1)


def report(options, rounds):
    with tfstream.open(options.reader, options.stream) as stream:
        returns = [len(episode) - 1 for episode in stream.episodes() if episode.complete]  # 1 for each step
    print(
        f"step {rounds * ACTORS * STEPS:6}  mean return of the last 20 episodes {np.mean(returns[-20:]):5.1f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ingest", default="tcp://127.0.0.1:7450")
    parser.add_argument("--reader", default="tcp://127.0.0.1:7451")
    parser.add_argument("--stream", default=time.strftime("dqn-%Y%m%d-%H%M%S"), help="a name that is not in use")
    parser.add_argument("--rounds", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    actors = [spawn.Process(target=act, args=(options, ACTORS * options.seed + n), daemon=True) for n in range(ACTORS)]
    for actor in actors:
        actor.start()
    learn(options)
    for actor in actors:
        actor.join()
