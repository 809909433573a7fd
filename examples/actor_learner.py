"""Actors play, and a learner learns from their episodes: tfcluster run configs/actor_learner.yaml

The game is a walk through a row of rooms, in each of which only one door leads on. Actors play it
with the latest policy, and put episodes in a queue. The learner improves the policy by REINFORCE.
The queue is short, so an actor that gets ahead waits, and no episode is from a much older policy.
"""

import numpy as np

import tfcluster

ROOMS, DOORS = 6, 3
RIGHT_DOOR = np.random.default_rng(0).integers(DOORS, size=ROOMS)
EPISODES = 64  # in one item
UPDATES = 100


def softmax(logits):
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def play(odds, random):
    """Returns the doors that each episode chose, and how many rooms it got through."""
    doors = np.transpose([random.choice(DOORS, size=EPISODES, p=room) for room in odds])
    return doors, np.cumprod(doors == RIGHT_DOOR, axis=1).sum(axis=1)


def chance_to_win(logits):
    return softmax(logits)[np.arange(ROOMS), RIGHT_DOOR].prod()


def act():
    random = np.random.default_rng([task.index, task.attempt])
    try:
        while True:
            odds = softmax(policy.read())
            doors, rewards = play(odds, random)
            episodes.put({"odds": odds, "doors": doors, "rewards": rewards})
    except tfcluster.QueueClosed:
        print("the learner has had enough")


def learn():
    for update in range(UPDATES):
        if update % 20 == 0:
            print(f"update {update}: wins {chance_to_win(policy.read()):.1%} of games")
        batch = episodes.get()
        advantages = batch["rewards"] - batch["rewards"].mean()
        scores = np.eye(DOORS)[batch["doors"]] - batch["odds"]
        policy.assign_add(0.5 * np.tensordot(advantages, scores, 1) / EPISODES)
    episodes.close()
    print(f"trained: wins {chance_to_win(policy.read()):.1%} of games")


task = tfcluster.current_task()
policy = task.variable("policy", np.zeros((ROOMS, DOORS)))
episodes = task.queue("episodes", capacity=2)
if task.job == "learner":
    learn()
else:
    act()
