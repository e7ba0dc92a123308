"""Behaviour cloning on the best episodes of a stream, against cloning all of them.

    python examples/behaviour_cloning.py cloning-data

Each run records more demonstrations of CartPole into the folder, and trains on all that it holds. An episode's hash
depends on its id alone, so one that was held out for validation stays held out, however the stream grows.
"""

import argparse

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import tfstream
from tfstream.adapters.gymnasium import Record
from tfstream.adapters.torch import StreamDataset

STREAM = "demonstrations"
TRAINING, VALIDATION = "episode.hash >= 0.25", "episode.hash < 0.25"


def play(env, policy, seed):
    """The return of one episode."""
    observation, _ = env.reset(seed=seed)
    total, over = 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        total, over = total + reward, terminated or truncated
    return total


def record(folder, episodes, seed):
    """Every operator can balance the pole, but nine in ten lean to one side, and drive the cart off the track."""
    rng = np.random.default_rng(seed)
    with tfstream.Producer(folder, STREAM) as producer, Record(gymnasium.make("CartPole-v1"), producer) as env:
        for episode in range(episodes):
            lean = rng.uniform(0.8, 1.2) if episode % 10 else 0.0
            play(env, lambda seen, lean=lean: int(seen @ [0.1, 0.3, 6, 1] + lean > 0), int(rng.integers(2**31)))


def batches(folder, where):
    # An episode's last row holds its final observation, on which nobody acted.
    where = f"{where} and not is_last"
    dataset = StreamDataset(folder, STREAM, batch_size=256, follow=False, shuffle=0, where=where)
    return DataLoader(dataset, batch_size=None)


def clone(folder, where, epochs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = batches(folder, f"{where} and {TRAINING}")
    for _ in range(epochs):
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["observation"]), batch["action"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model


@torch.no_grad()
def judge(folder, where, model, games):
    """How often the model acts as the held-out operators did, and the mean return that it gets by itself."""
    held_out = batches(folder, f"{where} and {VALIDATION}")
    agrees = torch.cat([model(batch["observation"]).argmax(1) == batch["action"] for batch in held_out])
    env = gymnasium.make("CartPole-v1")
    returns = [play(env, lambda seen: int(model(torch.from_numpy(seen)).argmax()), seed) for seed in range(games)]
    return agrees.float().mean(), np.mean(returns)


def main(folder, episodes, epochs, games, seed):
    record(folder, episodes, seed)
    stream = tfstream.open(folder, STREAM)
    returns = [episode.total_reward for episode in stream.episodes(where="episode.complete")]
    print(f"{len(returns)} episodes, {len(stream.episodes(where=VALIDATION))} of them held out")
    best = f"episode.total_reward >= {np.quantile(returns, 0.95)}"
    for name, where in ("all", "episode.complete"), ("best", best):
        agreement, score = judge(folder, where, clone(folder, where, epochs), games)
        print(f"{name:4}  return {score:5.1f}  held-out agreement {agreement:.2f}  where {where}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--episodes", type=int, default=500, help="how many more to record")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--games", type=int, default=20, help="how many episodes each clone plays")
    parser.add_argument("--seed", type=int, help="for the new demonstrations")
    main(**vars(parser.parse_args()))
