"""Learns CartPole with actors in other processes, one of which is killed on the way.

Each actor refreshes its policy before every action. The learner trains by PPO on their episodes,
and publishes after each round. It needs gymnasium.
"""

import argparse
import collections
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import gymnasium
import numpy as np
import paceline.torch
import torch

# CartPole-v1 counts as solved at this mean length, of at most 500.
SOLVED = 475
STEPS_IN_ROUND = 2000
DISCOUNT = 0.99


class Episode(NamedTuple):
    observations: np.ndarray
    actions: np.ndarray
    # Of each action, under the version that chose it.
    chances: np.ndarray
    # Seconds for each action: its refresh, and that with the forward pass.
    latencies: np.ndarray


def policy() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))


@torch.inference_mode()
def play(
    env: gymnasium.Env,
    model: torch.nn.Module,
    follower: paceline.torch.Follower,
    random: np.random.Generator,
) -> Episode:
    steps, ended = [], False
    observation, _ = env.reset(seed=int(random.integers(2**31)))
    while not ended:
        start = time.perf_counter()
        follower.refresh()
        refreshed = time.perf_counter()
        chances = model(torch.from_numpy(observation)).softmax(0).tolist()
        latencies = (refreshed - start, time.perf_counter() - start)
        action = int(random.random() < chances[1])
        steps.append((observation, action, chances[action], latencies))
        observation, _, fell, timed_out, _ = env.step(action)
        ended = fell or timed_out
    return Episode(*map(np.array, zip(*steps, strict=True)))


def act(name: str, seed: int, learner: Connection) -> None:
    torch.set_num_threads(1)
    env, model, random = gymnasium.make("CartPole-v1"), policy(), np.random.default_rng(seed)
    follower = paceline.torch.Follower(name, model, timeout=60)
    while follower.is_publisher_alive():
        learner.send(play(env, model, follower, random))


def gather(actors: list[Connection]) -> list[Episode]:
    """A round of episodes. Each actor has its own pipe, since one that dies would jam a queue."""
    episodes: list[Episode] = []
    while sum(len(episode.actions) for episode in episodes) < STEPS_IN_ROUND:
        ready = wait(actors, timeout=300) if actors else []
        if not ready:
            sys.exit("no actor is left")
        for actor in [actor for actor in actors if actor in ready]:
            try:
                episodes.append(actor.recv())
            except (EOFError, OSError):
                actors.remove(actor)
                print(f"an actor has died; {len(actors)} go on")
    return episodes


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: list[Episode]) -> None:
    observations, actions, chances, _ = (
        torch.from_numpy(np.concatenate(it)) for it in zip(*batch, strict=True)
    )
    # Each step earns 1, so its return follows from the steps that are left.
    left = torch.cat([torch.arange(len(episode.actions), 0, -1) for episode in batch])
    returns = 1 - DISCOUNT**left
    advantages = (returns - returns.mean()) / (returns.std() + 1e-8)
    for _ in range(8):
        ratios = model(observations).softmax(1).gather(1, actions[:, None])[:, 0] / chances
        loss = -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=200, help="give up after this many")
    parser.add_argument("--kill-at", type=int, default=3, help="the round that kills an actor")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    name, model = f"cartpole-{os.getpid()}", policy()
    optimizer = paceline.torch.Adam(model.parameters(), lr=1e-2, max_grad_norm=1.0)
    publisher = paceline.torch.Publisher(name, model)
    context, processes, actors = multiprocessing.get_context("spawn"), [], []
    for seed in range(options.actors):
        ours, theirs = context.Pipe(duplex=False)
        processes.append(context.Process(target=act, args=(name, seed, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        actors.append(ours)

    lengths: collections.deque[int] = collections.deque([0] * 20, maxlen=20)
    latencies = []
    for number in range(options.rounds):
        if number == options.kill_at:
            processes[0].kill()
        episodes = gather(actors)
        lengths.extend(len(episode.actions) for episode in episodes)
        latencies += [episode.latencies for episode in episodes]
        if np.mean(lengths) >= SOLVED:
            break
        learn(model, optimizer, episodes)
        print(f"version {publisher.publish()}: mean length {np.mean(lengths):.0f}")
    for process in processes:
        process.kill()

    for work, times in zip(
        ["refresh", "refresh and act"], np.concatenate(latencies).T, strict=True
    ):
        figures = (f"p{q:g} {np.percentile(times, q) * 1e6:.1f} µs" for q in (50, 99, 99.9))
        print(f"{work}: {', '.join(figures)}")
    if np.mean(lengths) < SOLVED:
        sys.exit(f"not solved in {options.rounds} rounds")
    print(f"solved: the last 20 episodes have a mean length of {np.mean(lengths):.0f}")


if __name__ == "__main__":
    main()
