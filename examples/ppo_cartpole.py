"""Asynchronous PPO on CartPole, in PyTorch. Actors and learner are separate processes that share nothing but a daemon.

    tfstream serve &
    python examples/ppo_cartpole.py

That starts a learner and two actors. To start each by itself, give all the same --stream, and each its --role. Any of
them, or the daemon, can then be killed and started again.
"""

import argparse
import multiprocessing
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import tfstream
from tfstream.adapters.gymnasium import RecordVector

ACTORS, ENVS, UNROLL = 2, 16, 32  # for each version, each actor adds one unroll of each of its environments
AHEAD, MAX_LAG = 2, 4  # in versions: how far the actors work ahead, and the age at which an unroll is skipped
GAMMA, LAMBDA, CLIP, EPOCHS = 0.99, 0.95, 0.1, 6
SCALE, REWARD_SCALE = torch.tensor([1, 1, 0.1, 1]), 30  # of an observation and of a reward

torch.set_num_threads(1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (2, 1)
        )

    def policy(self, observations):
        return Categorical(logits=self.actor(observations / SCALE), validate_args=False)

    def value(self, observations):
        return self.critic(observations / SCALE)[..., 0]


@torch.no_grad()
def act(options, seed):
    torch.manual_seed(seed)
    model = Model()
    producer = tfstream.Producer(options.ingest, options.stream)
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", ENVS), producer, unrolls=True, carry=["version"])
    observations, _ = envs.reset(seed=seed)
    with producer, tfstream.Subscriber(options.reader, f"{options.stream}-policy") as policies:
        version, weights = policies.wait()
        due = version - AHEAD + 1  # the version to wait for before the next unrolls
        while True:
            model.load_state_dict(weights)
            for _ in range(UNROLL):
                policy = model.policy(torch.from_numpy(observations))
                actions = policy.sample()
                extras = {"log_prob": policy.log_prob(actions), "version": np.full(ENVS, version)}
                observations, *_ = envs.step(actions.numpy(), extras)
            try:
                version, weights = policies.wait(due, timeout=1)
                due += 1
            except tfstream.Timeout:
                pass  # The learner may be waiting for unrolls that were lost or skipped, so make some more.


def update(model, optimizer, batch):
    """PPO on unrolls of the shape (batch, UNROLL + 1). The last step only gives a value to bootstrap from."""
    batch = {key: torch.from_numpy(column) for key, column in batch.items()}
    real = ~batch["is_last"][:, :-1]  # an episode's final observation has a row of its own, with no action
    with torch.no_grad():
        values = model.value(batch["observation"]) * ~batch["is_terminal"]
        log_probs = model.policy(batch["observation"]).log_prob(batch["action"])
    errors = batch["reward"][:, :-1].float() / REWARD_SCALE + GAMMA * values[:, 1:] - values[:, :-1]
    advantages = torch.zeros_like(values)
    for step in reversed(range(UNROLL)):
        advantages[:, step] = real[:, step] * (errors[:, step] + GAMMA * LAMBDA * advantages[:, step + 1])

    # An older policy chose the actions. Importance weights correct for that, and PPO clips around the present one.
    weights = (log_probs - batch["log_prob"]).exp().clamp(max=2)
    columns = batch["observation"], batch["action"], log_probs, weights, advantages, advantages + values
    observations, actions, log_probs, weights, advantages, targets = (column[:, :-1][real] for column in columns)
    advantages = weights * (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        ratios = (model.policy(observations).log_prob(actions) - log_probs).exp()
        gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        optimizer.zero_grad()
        (nn.functional.mse_loss(model.value(observations), targets) - gain).backward()
        optimizer.step()


def learn(options):
    torch.manual_seed(options.seed)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-5)
    checkpoint = Path(f"{options.stream}.pt")
    saved = {"rounds": 0, "position": "earliest"}
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    unrolls = tfstream.Reader(
        options.reader,
        options.stream,
        batch_size=ACTORS * ENVS,
        window=UNROLL + 1,
        stride=UNROLL,
        by=("env_id", "env_step"),
        start=saved["position"],
    )
    with unrolls, tfstream.Publisher(options.ingest, f"{options.stream}-policy") as policies:
        for number in range(saved["rounds"] + 1, options.rounds + 1):
            version = policies.publish(model.state_dict())
            unrolls.where = f"version >= {version - MAX_LAG}"
            batch = next(unrolls)
            optimizer.param_groups[0]["lr"] = 0.002 * (1 - (number - 1) / options.rounds)
            update(model, optimizer, batch)
            if number % 10 == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save({**state, "rounds": number, "position": batch.position}, checkpoint)
                report(options, number, unrolls.skipped)


def save(state, path):
    """A crash leaves the old file or the new one, so the position always belongs to the model beside it."""
    with open(f"{path}.new", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def report(options, number, skipped):
    with tfstream.open(options.reader, options.stream, timeout=None) as stream:
        ended = sorted(stream.episodes(where="episode.complete"), key=lambda episode: episode.offsets[-1])
    mean = np.mean([episode.total_reward for episode in ended[-20:]])
    print(f"round {number:4}  stale unrolls {skipped:4}  mean return of the last 20 episodes {mean:5.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ingest", default="tcp://127.0.0.1:7450")
    parser.add_argument("--reader", default="tcp://127.0.0.1:7451")
    parser.add_argument("--stream", default=time.strftime("ppo-%Y%m%d-%H%M%S"), help="resumes from STREAM.pt")
    parser.add_argument("--role", choices=["all", "learner", "actor"], default="all")
    parser.add_argument("--rounds", type=int, default=150)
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
