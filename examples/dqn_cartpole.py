"""DQN on CartPole, in numpy. Actors and learner are separate processes that share nothing but a daemon.

    tfstream serve &
    python examples/dqn_cartpole.py

That starts a learner and two actors. To start each by itself, give all the same --stream, and each its --role. Any of
them, or the daemon, can then be killed and started again.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import time
from itertools import pairwise
from pathlib import Path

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
    env = Record(gymnasium.make("CartPole-v1"), producer)
    observation, _ = env.reset(seed=seed)
    with producer, tfstream.Subscriber(options.reader, f"{options.stream}-policy") as policies:
        version, policy = policies.wait()
        while True:
            for explores in random.random(STEPS) < policy["epsilon"]:
                action = random.integers(2) if explores else forward(policy["layers"], observation)[-1].argmax()
                observation, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    observation, _ = env.reset()
            # After a second it goes on anyway: the learner may be waiting for the steps of an actor that has died.
            with contextlib.suppress(tfstream.Timeout):
                version, policy = policies.wait(version + 1, timeout=1)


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
    checkpoint = Path(f"{options.stream}.json")
    saved = {"rounds": 0}
    if checkpoint.exists():
        saved = json.loads(checkpoint.read_text())
        layers, moments = ([np.float32(array) for array in saved[key]] for key in ("layers", "moments"))
        replay.load_state_dict(saved["replay"])
    with replay, tfstream.Publisher(options.ingest, f"{options.stream}-policy") as policies:
        for number in range(saved["rounds"], options.rounds):
            policies.publish({"layers": layers, "epsilon": max(0.02, 1 - number / 20)})
            batch = replay.sample()
            # The targets stay fixed through the round, which is what a target network is for.
            returns, discounts, steps = tfstream.n_step_returns(batch, GAMMA)
            later = batch["observation"][np.arange(len(steps)), steps]
            targets = np.float32((1 - GAMMA) * returns + discounts * forward(layers, later)[-1].max(axis=1))
            rate = 0.001 * (1 - number / options.rounds)
            for rows in np.array_split(np.flatnonzero(steps), UPDATES):
                update(layers, moments, rate, batch["observation"][rows, 0], batch["action"][rows, 0], targets[rows])
            if number % 5 == 4:
                state = {"layers": layers, "moments": moments, "replay": replay.state_dict()}
                save({**state, "rounds": number + 1}, checkpoint)
                report(options, number + 1)


def save(state, path):
    """A crash leaves the old file or the new one."""
    with open(f"{path}.new", "w") as file:
        file.write(json.dumps(state, default=np.ndarray.tolist))
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def report(options, number):
    with tfstream.open(options.reader, options.stream, timeout=None) as stream:
        mean = np.mean([episode.total_reward for episode in stream.episodes(where="episode.complete")[-20:]])
    print(f"round {number:4}  mean return of the last 20 episodes {mean:5.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ingest", default="tcp://127.0.0.1:7450")
    parser.add_argument("--reader", default="tcp://127.0.0.1:7451")
    parser.add_argument("--stream", default=time.strftime("dqn-%Y%m%d-%H%M%S"), help="resumes from STREAM.json")
    parser.add_argument("--role", choices=["all", "learner", "actor"], default="all")
    parser.add_argument("--rounds", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0, help="give each actor its own")
    options = parser.parse_args()
    if options.role == "all":
        spawn = multiprocessing.get_context("spawn")
        for number in range(ACTORS):
            spawn.Process(target=act, args=(options, ACTORS * options.seed + number), daemon=True).start()
    if options.role == "actor":
        act(options, options.seed)
    else:
        learn(options)
