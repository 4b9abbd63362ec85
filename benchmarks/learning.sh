#!/usr/bin/env bash
# Train EVAL. Name the studies to run, or none for all of them. Finished runs are not repeated.
# The defaults and hyperparams/ were tuned on seeds below 100.
set -euo pipefail
cd "$(dirname "$0")/.."
source benchmarks/compare.sh

first_three() {
    compare "$@" --envs CartPole-v1 Acrobot-v1 --steps 15000 --eval-freq 500
    compare "$@" --envs MountainCar-v0 --steps 25000 --eval-freq 1000
}

defaults() {
    first_three classic --seeds 10 --algos eval:default
    compare classic --seeds 5 --algos eval:default --envs LunarLander-v3 --steps 100000 --eval-freq 4000
}

tuned() {
    compare classic --seeds 10 --until-solved --algos eval eval_ppi --envs CartPole-v1 Acrobot-v1 --eval-freq 250
    compare classic --seeds 10 --until-solved --algos eval eval_ppi --envs MountainCar-v0 --eval-freq 500
    compare classic --seeds 5 --until-solved --algos eval eval_ppi --envs LunarLander-v3 --eval-freq 1000
}

paper() {
    first_three classic --seeds 5 --until-solved --algos eval_paper
}

# Slippery ice needs many episodes to tell 0.70 from 0.74.
toy_text() {
    compare toy-text --seeds 5 --algos eval:default --envs FrozenLake-v1 --steps 50000 --eval-freq 10000 --eval-episodes 2000
    compare toy-text --seeds 5 --algos eval:default --envs CliffWalking-v1 --steps 20000 --eval-freq 2000 --episode-cap 200
    compare toy-text --seeds 5 --algos eval:default --envs Taxi-v4 --steps 150000 --eval-freq 15000 --eval-episodes 100
}

discount() {
    compare discount --seeds 3 --algos eval:default --envs HeavenAndHell-v0 --steps 60000 --eval-freq 10000
    compare discount --seeds 3 --algos eval:default --envs LostSalesInventory-v0 --steps 100000 --eval-freq 10000
}

pendulum() {
    compare pendulum --seeds 10 --algos eval:default --envs Pendulum-v1 --steps 8000 --eval-freq 250
    compare pendulum --seeds 10 --algos eval --envs Pendulum-v1 --steps 8000 --eval-freq 250
}

sparse() {
    compare continuous --seeds 5 --algos eval:default --envs MountainCarContinuous-v0 --steps 30000 --eval-freq 2500
}

swimmer() {
    compare continuous --seeds 3 --until-solved --threshold 250 --algos eval:default --envs Swimmer-v5 \
        --steps 200000 --eval-freq 10000 --eval-episodes 3
}

mujoco() {
    compare mujoco --seeds 3 --algos eval --envs Hopper-v5 HalfCheetah-v5 --eval-freq 10000
}

minatar() {
    compare minatar --seeds 3 --algos eval --envs MinAtar/Breakout-v1 --eval-freq 20000 \
        --conf-file benchmarks/minatar.yml --gym-packages benchmarks.minatar_task
}

ablation() {
    local variants=(eval:default)
    for change in n_steps=1 noise_hold=1 behaviour_entropy=None curiosity=0 damping=0 weight_averaging=0 \
        "policy_kwargs=dict("{layer_norm,dueling,normalize_observations}"=False)"; do
        variants+=("eval:default,$change")
    done
    first_three ablation --seeds 5 --until-solved --algos "${variants[@]}"
    compare ablation --seeds 3 --until-solved --algos eval:default eval:default,optimism=0 --envs CliffWalking-v1 \
        --steps 20000 --eval-freq 2000 --episode-cap 200
    compare ablation --seeds 3 --algos eval:default eval:default,damping=0 --envs LunarLander-v3 \
        --steps 32000 --eval-freq 16000
    compare ablation --seeds 3 --algos eval:default eval:default,ridge=0 --envs LostSalesInventory-v0 \
        --steps 50000 --eval-freq 50000 --rate-steps 200000
}

[ $# -gt 0 ] || set -- defaults tuned paper toy_text discount pendulum sparse swimmer mujoco minatar ablation
for study in "$@"; do
    "$study"
done
