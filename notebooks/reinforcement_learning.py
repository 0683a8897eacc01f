# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Reinforcement learning
#
# > **In short.** Without target networks, Bundles do learn faster and more stably than MLPs of their size. On
# > LunarLander, tuning the MLP's rate halves that lead. On Pendulum many MLPs freeze, at every rate that we
# > tried. The bioclock clearly helps in one case of four. Fewer than half of the agents swing as the paper
# > describes, and their swings do not follow the buffer's length.
#
# An agent learns by acting, so its data changes as it improves. Once it is good it never sees the early
# mistakes again, and may forget how to avoid them. Reinforcement learning is continual learning whether we
# like it or not.
#
# Deep agents usually lean on two crutches. A [replay](../book/glossary.md#replay) buffer mixes old experience into every
# batch. A [target network](../book/glossary.md#target-network), a slowly moving copy of the agent, keeps the goal of learning
# still. [Cao (2019)](https://arxiv.org/abs/1903.03511) takes them away, and argues in his Fig. 4 that a network that forgets less can
# stand without.
#
# ## The experiment in small
#
# In *Q-learning* a network estimates $Q(s, a)$, the reward still to come if the agent takes action $a$ in
# state $s$. After a step that earns $r$ and leads to $s'$, a better estimate is
#
# $$
# y = r + \gamma \max_{a'} Q(s', a')
# $$
#
# where the *discount* $\gamma$ makes later rewards count a little less. The loss is the mean of
# $(y - Q(s, a))^2$. With no target network, $y$ is computed by the very network that is being trained.

# %%
import gymnasium as gym
import matplotlib.pyplot as plt
import torch
from torch import nn

from cllib import BundleLinear


def q_loss(q, state, action, reward, next_state, continues, discount=0.99):
    with torch.no_grad():
        target = reward + discount * continues * q(next_state).amax(1)
    return (target - q(state)[torch.arange(len(action)), action]).square().mean()


# %% [markdown]
# The paper's Algorithm 1 collects a batch of steps, takes several gradient steps on it, and throws it away.
# To *explore*, the agent sometimes acts at random, less often as time goes on.
#
# We run it on CartPole, where the agent pushes a cart left or right to balance a pole, and earns 1 for each
# step until the pole falls.


# %%
def q_learning(q, steps=5000, batch_size=128, updates=10):
    """The step at which each episode ended, and its total reward."""
    env, optimizer = gym.make("CartPole-v1"), torch.optim.Adam(q.parameters(), lr=0.002)
    state = torch.tensor(env.reset(seed=0)[0])
    batch, episodes, total = [], [], 0
    for step in range(steps):
        explores = torch.rand(()) < max(0.05, 1 - 2 * step / steps)
        with torch.no_grad():
            action = torch.randint(2, ()) if explores else q(state).argmax()
        observation, reward, fell, timed_out, _ = env.step(action.item())
        next_state, total = torch.tensor(observation), total + reward
        batch.append((state, action, torch.tensor(reward), next_state, torch.tensor(not fell)))
        state = next_state
        if fell or timed_out:
            episodes.append((step, total))
            state, total = torch.tensor(env.reset()[0]), 0
        if len(batch) == batch_size:
            columns = [torch.stack(column) for column in zip(*batch, strict=True)]
            for _ in range(updates):
                optimizer.zero_grad()
                q_loss(q, *columns).backward()
                optimizer.step()
            batch.clear()  # no replay: these steps are never seen again
    return torch.tensor(episodes).T


# %% mystnb={"image": {"alt": "The reward of each CartPole episode for a Bundle and an MLP. It rises from about 20, unevenly."}}
figure, ax = plt.subplots(figsize=(6.5, 3), layout="constrained")
for name, layer, hidden in (("Bundle", BundleLinear, 32), ("MLP", nn.Linear, 104)):
    torch.manual_seed(0)
    q = nn.Sequential(layer(4, hidden), nn.Tanh(), nn.LayerNorm(hidden), nn.Linear(hidden, 2))
    ax.plot(*q_learning(q), ".-", linewidth=0.5, label=name)
ax.set(xlabel="step", ylabel="total reward of an episode")
ax.legend()
plt.show()

# %% [markdown]
# Random pushes earn about 20, and an episode is stopped at 500. Watch for an agent that learns to balance and
# then loses the skill again. That is forgetting, with no change of task.
#
# Do not rank the [Bundle](../book/glossary.md#bundle) and the [MLP](../book/glossary.md#mlp) by this figure. It is one short run of each, and
# luck plays a large part: try another [seed](../book/glossary.md#seed). The rest of this chapter uses stored runs of ten.
#
# ## Four networks of one size
#
# The paper uses two harder environments. In LunarLander the agent fires one of three engines, or none, to
# land a craft. In Pendulum it chooses a torque, to swing a rod upright and hold it there.
#
# It compares four networks: an MLP and a Bundle, each with and without a [bioclock](../book/glossary.md#bioclock). Each is
# built as ours above, from one layer (linear or bundle), tanh, layer normalisation and a linear output. With
# a bioclock, two features that encode the time step join the observation.

# %% tags=["parameters", "hide-cell"]
# These settings are for the last section, "Rerun it yourself".
profile = "quick"  # or "paper"
seeds = None  # the profile's own number
parameters = {}  # settings to change, such as {"lander.episodes": 300}
fresh = False  # retrain even what is stored
device = "auto"  # or "cpu", "cuda"
prepared = None  # set by `cllib run`, in place of all the above

# %% tags=["hide-cell"]
import numpy as np

from cllib.book import film
from cllib.book.chapters.regression import count_parameters
from cllib.book.chapters.reinforcement_learning import AGENTS, drawdown, rising_phases, sweeps
from cllib.book.figures import GREY, MODELS, band, legend_below, smooth
from cllib.book.study import Study, say, source
from cllib.book.tables import spread
from cllib.ideas.agents import ActorCritic, Architecture, QPolicy, TimeAwareNetwork, Transitions

study = Study("reinforcement_learning", profile, seeds, parameters, fresh, device, prepared)
PLACES = {"lander": "LunarLander", "pendulum.small": "Pendulum"}


def draw_tests(ax, runs, share, seed=slice(None)):
    """Test rewards, averaged over a window that is this share of the run."""
    for name, run in runs.items():
        rewards = run["testing"][seed]
        episodes = run.experiment.test_every * np.arange(1, rewards.shape[1] + 1)
        smoothed = smooth(rewards, round(share * len(episodes)))
        band(ax, episodes, smoothed, extremes=True, **MODELS[name])
    ax.set(xlabel="episode", ylabel="total reward of an episode")


def late(rewards):
    """Each seed's mean over the last sixth of its tests."""
    return rewards[:, -max(1, rewards.shape[1] // 6) :].mean(1)


def frozen(run):
    """Which seeds' actors push with full torque, the same way, in 1,000 random states."""
    angle, speed, step = torch.rand(3, 1000, generator=torch.Generator().manual_seed(0))
    angle = 2 * np.pi * angle
    states = torch.stack([angle.cos(), angle.sin(), 16 * speed - 8, 200 * step], dim=1)
    torques = [run.experiment.restore(weights)(states)[:, 0].detach() for weights in run["weights"]]
    return np.array([abs(torque.mean().item()) > 0.99 for torque in torques])


# %% tags=["hide-input"]
@study.table("Our counts are those of the paper's Table 1.", rerun=False)
def sizes(runs):
    def size(name):
        settings = runs[name].experiment
        return f"{settings.hidden} units, {count_parameters(settings.untrained)} parameters"

    rows = [(MODELS[n]["label"], size(f"lander.{n}"), size(f"pendulum.small.{n}")) for n in AGENTS]
    return ("Network", "LunarLander", "Pendulum (actor and critic)"), rows


# %% [markdown]
# ## Landing with no replay
#
# On LunarLander, Algorithm 1 takes 50 gradient steps on each batch of 512. The paper [claims](../book/glossary.md#claim) that
# Bundles learn faster and more stably than MLPs (we call that C12). Its text gives no rewards to compare
# with ours.
#
# We test each agent from time to time without exploration. We measure speed by the mean of all its tests,
# and stability by how far they fall below its best so far.


# %% tags=["hide-input"]
@study.figure(
    "fig4a",
    "Cao's Fig. 4a: reward under Q-learning with no replay and no target network. Curves are smoothed over a thirtieth of the run (in training, at least 10 episodes). Bands span the seeds.",
)
def landing(runs):
    figure, (tests, training) = plt.subplots(1, 2, figsize=(7.5, 3.8), sharey=True)
    lander = runs.under("lander")
    draw_tests(tests, lander, 1 / 30)
    for name, run in lander.items():
        episodes = np.arange(1, run.experiment.episodes + 1)
        rewards = smooth(run["training"], max(10, len(episodes) // 30))
        band(training, episodes, rewards, extremes=True, linestyle="--", **MODELS[name])
    if run.experiment.env.startswith("LunarLander"):
        tests.axhline(200, color=GREY, linestyle=":", label="counts as solved")
    tests.set(title="Tests, without exploration")
    training.set(title="Training, with exploration", xlabel="episode")
    legend_below(figure, tests, 3)
    return figure


@study.table("Test rewards of Q-learning, as means over seeds with half their 95% intervals.")
def landing_rewards(runs):
    rows = []
    for name, run in runs.under("lander").items():
        rewards = run["testing"]
        columns = rewards.mean(1), rewards.max(1), drawdown(rewards), late(rewards)
        solved = f"{(late(rewards) > 200).sum()} of {len(rewards)}"
        rows.append((MODELS[name]["label"], *(spread(c, ".0f") for c in columns), solved))
    return ("Network", "Mean", "Best", "Fall below its best", "Last sixth", "Ends above 200"), rows


@study.passage
def landing_result(runs):
    ends = {name: late(run["testing"]).mean() for name, run in runs.under("lander").items()}
    say(f"""
        The claim holds. Over its last 500 episodes the Bundle scores {ends["bundle"]:.0f}, and the MLP
        {ends["mlp"]:.0f}. With a bioclock they end at {ends["bundle_clock"]:.0f} and
        {ends["mlp_clock"]:.0f}, which the spread of the seeds cannot tell from no clock at all.
    """)


# %% [markdown]
# The difference is not in what they can find: each network's *best* test is about equally good, and well
# past 200. But every batch overwrites some of what the last one taught, and the MLP falls further back. Nor
# is the Bundle immune: few of its seeds stay above 200.
#
# Is the MLP merely at the wrong learning rate? We tried several for each network without a clock, on seeds of
# their own and for the first part of a run, and then ran the ten seeds at the best. Here is that for both
# environments; Pendulum follows below.


# %% tags=["hide-input"]
@study.figure(
    "sweep",
    "The search: mean test reward over the first 1,000 episodes of LunarLander and 300 of Pendulum. Dots are seeds, and the dotted line is the paper's rate.",
    profile="search",
)
def search(runs):
    figure, axes = plt.subplots(1, 2, figsize=(7.5, 3))
    for ax, (place, title) in zip(axes, PLACES.items(), strict=True):
        for model in ("mlp", "bundle"):
            sweep = sweeps()[f"{place}.{model}"]
            scores = sweep.scores(list(runs.under(f"{place}.{model}").values()))
            ax.plot(sweep.rates, scores.mean(0), **MODELS[model])
            ax.plot(sweep.rates, scores.T, ".", color=MODELS[model]["color"], alpha=0.6)
        ax.axvline(5e-4, color=GREY, linestyle=":")
        ax.set(title=title, xscale="log", xlabel="learning rate")
        ax.set_xticks(sweep.rates, [f"{rate:g}" for rate in sweep.rates])
        ax.minorticks_off()
    axes[0].set(ylabel="mean test reward")
    legend_below(figure, axes[0])
    return figure


@study.figure(
    "tuned",
    "Test reward with each network at its best rate. Smoothing and bands are as in Cao's Fig. 4.",
    rerun=False,
)
def tuned(runs):
    figure, axes = plt.subplots(1, 2, figsize=(7.5, 3.2))
    for ax, (place, title), share in zip(axes, PLACES.items(), (1 / 30, 1 / 24), strict=True):
        agents = runs.under(f"tuned.{place}")
        draw_tests(ax, agents, share)
        rates = ", ".join(
            f"{MODELS[n]['label']} {run.experiment.lr:g}" for n, run in agents.items()
        )
        ax.set(title=f"{title}: {rates}")
    legend_below(figure, axes[0])
    return figure


# %% [markdown]
# The paper's rate is the Bundle's best, and the search gives the MLP three times as much. On LunarLander the tuned MLP closes about half of
# the gap. The Bundle still learns faster, but is no longer clearly the steadier.

# %% tags=["hide-input"]
study.verdict("C12")

# %% [markdown]
# Here are the four landers, flying now from their stored final weights. They differ far less than their learning curves do, and C12 rests on the whole curve.


# %% tags=["hide-input", "nbval-ignore-output"]
@study.passage
def flights(runs):
    order = "mlp", "bundle", "mlp_clock", "bundle_clock"
    film.show(
        {MODELS[name]["label"]: runs[f"lander.{name}"] for name in order},
        "The four trained landers, MLPs on the left and Bundles on the right.",
    )


# %% [markdown]
# ## Swinging up with no target network
#
# A torque is a real number, so there is no list of actions to take a maximum over. The paper's Algorithm 2,
# known as DDPG, uses two networks. The *critic* learns $Q(s, a)$, as before. The *actor* proposes an action,
# and learns by climbing the critic's slope.
#
# This agent does keep a replay buffer, small or large, but has no target networks. It explores by adding
# slowly drifting (Ornstein-Uhlenbeck) noise to its actions. The claim is again that Bundles learn faster and
# more stably (C13).


# %% tags=["hide-input"]
@study.figure(
    "fig4bcd",
    "Cao's Fig. 4b-d: test reward under DDPG with no target networks. On Pendulum a random policy gets about -1,200 and a good one about -150. Dotted lines are one buffer apart, the length that the paper gives for a rise. Curves are smoothed over a 24th of the run. Bands span the seeds.",
)
def swinging(runs):
    small, large = runs.under("pendulum.small"), runs.under("pendulum.large")
    figure, (b, c, d) = plt.subplots(1, 3, figsize=(8.5, 3.4), sharey=True)
    draw_tests(b, small, 1 / 24)
    draw_tests(c, small, 1 / 24, seed=slice(1))
    draw_tests(d, large, 1 / 24)
    settings = small["mlp"].experiment
    for filled in np.arange(0, settings.episodes, max(1, settings.buffer / settings.horizon))[1:]:
        c.axvline(filled, color=GREY, linewidth=0.5, linestyle=":")
    b.set(title=f"b. Buffer of {settings.buffer:,}")
    c.set(title="c. One seed of b", ylabel="")
    d.set(title=f"d. Buffer of {large['mlp'].experiment.buffer:,}", ylabel="")
    legend_below(figure, b)
    return figure


# %% [markdown]
# The MLPs' bands are so wide because their seeds fall into two groups: those that learn, and those that
# *freeze*. A frozen actor pushes with full torque, the same way in every state. Its output tanh is saturated,
# so no gradient reaches it. We count them from the stored final weights, on 1,000 random states.


# %% tags=["hide-input"]
@study.table(
    "Test rewards on Pendulum, as means over seeds with half their 95% intervals.", rerun=False
)
def swinging_rewards(runs):
    rows = []
    for buffer in ("small", "large"):
        for name, run in runs.under(f"pendulum.{buffer}").items():
            rewards, stuck = run["testing"], frozen(run)
            columns = rewards.mean(1), late(rewards[~stuck]), drawdown(rewards[~stuck])
            label = f"{MODELS[name]['label']}, {buffer} buffer"
            rows.append((label, stuck.sum(), *(spread(c, ".0f") for c in columns)))
    unfrozen = "Last sixth, unfrozen", "Fall below its best, unfrozen"
    return ("Network", "Frozen, of 10", "Mean", *unfrozen), rows


# %% [markdown]
# The claim holds, and freezing is much of the reason. No Bundle ends frozen. An MLP that escapes ends about
# as well as a Bundle, but gets there later.
#
# Two doubts remain. The MLP is much wider than the Bundle, but the appendix shows that a narrow one does no
# better. Nor does another rate save it. In the short trials above most MLPs stay near the worst reward at every
# rate, and the best one, chosen by two lucky seeds, froze all ten over a whole run. So the paper's rate is the
# better control here, and the Bundle beats both. A lower rate might do better over a whole run; we have not run one.

# %% tags=["hide-input"]
study.verdict("C13")

# %% [markdown]
# ## What the buffer does
#
# The paper sees a cycle in its curves. Reward rises for about as long as the buffer takes to fill, and then
# falls as old experience drops out and is forgotten (C15). In panel c above, each rise should span one gap
# between the dotted lines.
#
# Many curves do not cycle at all. The Bundle with a bioclock rises once and stays. We count a swing if the
# smoothed reward rises by 100 and falls by as much, and leave out the first rise, which is learning.


# %% tags=["hide-input"]
@study.passage
def cycles(runs):
    def swings(buffer):
        """How many agents swing, and their median rise in episodes."""
        agents = runs.under(f"pendulum.{buffer}")
        rises = [rising_phases(curve) for run in agents.values() for curve in run["testing"]]
        swinging = [found for found in rises if found]
        episodes = np.median(np.concatenate(swinging)) * agents["mlp"].experiment.test_every
        return f"{len(swinging)} of {len(rises)}", episodes

    (small, small_rise), (large, large_rise) = swings("small"), swings("large")
    say(f"""
        With the small buffer, {small} agents swing. Their median rise lasts {small_rise:.0f} episodes, and the
        buffer holds 100, much as the paper says.

        But with a buffer ten times as long, the {large} that swing rise for {large_rise:.0f} episodes,
        not ten times as many. So the match may be chance, helped by our smoothing over 50 episodes,
        which hides shorter swings.
    """)


# %% tags=["hide-input"]
study.verdict("C15")

# %% [markdown]
# The paper also says that a large buffer does not guarantee improvement, above all for the MLP, and that it
# is sometimes better to forget (C16).
#
# On average the large buffer helps, as panels b and d show. But "no guarantee" is about single agents, so we
# count those whose mean reward it raises by less than 10. Many MLPs are among them, mostly the frozen ones.
#
# "Above all for the MLP" cannot be judged here. The Bundles are near the best reward with either buffer, so
# they have little to gain.

# %% tags=["hide-input"]
study.verdict("C16")

# %% [markdown]
# ## What can a clock add?
#
# The last claim is that a bioclock helps both the MLP and the Bundle (C14). Two cautions apply to any such
# gain.
#
# First, the paper keeps the parameter count fixed, so a network with a clock is also *narrower*. The Bundle
# on LunarLander loses a third of its units.
#
# Second, the laws of these environments do not change with time. An episode that runs out of time has not
# ended in any physical sense, so our target $y$ still counts the reward that would have followed. The best
# policy then has no use for the step number $t$.
#
# A clock can still help the *learning*, by giving early and late states different inputs so that they
# interfere less. If that is all, a plain input $t / t_{max}$ should do as well, so we ran that
# [control](../book/glossary.md#control) for 300 episodes of Pendulum.
#
# The result is inconclusive. The clock clearly helps only the Bundle on Pendulum, whose swings it removes. On
# LunarLander it changes nothing that ten seeds can see, and the MLP's gain on Pendulum is lost in the chance
# of freezing. The bioclock is ahead of the plain input, but within the noise.

# %% tags=["hide-input"]
study.verdict("C14")

# %% [markdown]
# ## Exercises
#
# **1.** The library's `cllib.DQL` is Algorithm 1. Will it take `"Acrobot-v1"`? And `"Pendulum-v1"`?
#
# <details><summary>Solution</summary>
#
# It takes any Gymnasium environment with a flat vector of observations and a list of actions, such as
# Acrobot. Pendulum's action is a real number, and needs `cllib.DDPG`. This chapter's runs take the same
# environments, as in `cllib run reinforcement_learning -p lander.env CartPole-v1`. The widths stay those of
# Table 1, so the four networks are then no longer matched in size.
#
# ```python
# import cllib
#
# assert cllib.DQL("Acrobot-v1", seed=0).learn(600).episode_rewards[0] < 0
# refusal = ""
# try:
#     cllib.DQL("Pendulum-v1")
# except Exception as error:
#     refusal = str(error)
# assert "discrete" in refusal
# ```
#
# </details>
#
# **2.** What goes wrong if a time-out is treated like a fall, with no reward to follow? Take a world with one
# state and a reward of 1 at each step, a discount of 0.99, and a time-out after 200 steps.
#
# <details><summary>Solution</summary>
#
# The state is truly worth 1 / (1 − 0.99) = 100. If a time-out ends everything, it is worth 87 at the first
# step and 1 at the last. An agent with no clock cannot tell those apart, so its targets become inconsistent.
# An agent with a clock gains an advantage that comes from the bookkeeping and not from memory.
#
# ```python
# values = [0.0]  # after the time-out; then backwards in time
# for _ in range(200):
#     values.append(1 + 0.99 * values[-1])
# assert round(values[-1]) == 87 and values[1] == 1
# ```
#
# </details>
#
# ## Appendix


# %% tags=["hide-input"]
@study.passage
def details(runs):
    names = "narrow", "small.mlp", "small.bundle"
    narrow, wide, bundle = (runs[f"pendulum.{name}"]["testing"][:, :60].mean() for name in names)
    say(f"""
        <details><summary>Is it the MLP's width that freezes it?</summary>

        We suspected so, since Adam moves a sum of 860 units further in a step than one of 222, and added
        an MLP as narrow as the Bundle. It does no better. Over the first 300 episodes it averages
        {narrow:.0f}, the wide MLP {wide:.0f} and the Bundle {bundle:.0f}.

        </details>
    """)


# %% [markdown]
# <details><summary>Pendulum's three actions</summary>
#
# The Pendulum counts of Table 1 come out only if the action has *three* dimensions, though Pendulum takes one
# torque and ignores the rest. With one dimension the four networks would differ in size by almost a third. We
# run the paper's three; `-p action_width 1` runs the other.
#
# </details>
#
# These are the network and the two updates behind the stored runs.

# %% tags=["hide-cell"]
source(TimeAwareNetwork.forward, QPolicy.update, ActorCritic.update)

# %% [markdown]
# The `q_loss` that we wrote at the top is the loss of that first update.


# %% tags=["hide-input"]
class OnlyMeasure:
    """Stands in for an optimiser, and takes no step."""

    def minimise(self, loss):
        return loss()


policy = QPolicy(Architecture(4, 8, "bundle", "none", 200), choices=2, discount=0.99)
state, next_state = torch.randn(2, 16, 5)  # four observations and the time step
action, continues = torch.randint(2, (2, 16))
reward = torch.randn(16)
batch = Transitions(state, action[:, None], reward[:, None], next_state, continues[:, None])
mine = q_loss(policy.q, state, action, reward, next_state, continues)
print("agrees with the library:", torch.allclose(mine, policy.update(batch, OnlyMeasure())))

# %% [markdown]
# ## Rerun it yourself
#
# The next cell trains a few short episodes of each agent, with CartPole for LunarLander, and draws your own figures. That
# shows that they run, and is far too little to rank them. Change `parameters` above, or from a terminal:
# `cllib run reinforcement_learning -p lander.episodes 300`.

# %% tags=["nbval-ignore-output"]
own = study.rerun()

# %% tags=["remove-cell"]
# For the tests, which compare these early losses with the accepted ones.
study.openings(own, "lander", "pendulum.small")
