#!/usr/bin/env bash
# Train the peers. Name the studies to run, or none for all of them. Finished runs are not repeated.
set -euo pipefail
cd "$(dirname "$0")/.."
source benchmarks/compare.sh

classic() {
    compare classic --seeds 5 --until-solved --algos dqn ppo --envs CartPole-v1 Acrobot-v1 --eval-freq 500
    compare classic --seeds 5 --until-solved --algos dqn --envs MountainCar-v0 --eval-freq 1000
    compare classic --seeds 5 --until-solved --algos ppo --envs MountainCar-v0 --eval-freq 4000
    compare classic --seeds 5 --until-solved --algos dqn ppo --envs LunarLander-v3 --eval-freq 4000
}

pendulum() {
    compare continuous --seeds 5 --until-solved --algos sac crossq --envs Pendulum-v1 --eval-freq 250
    compare continuous --seeds 5 --until-solved --algos ppo --envs Pendulum-v1 --eval-freq 2000
}

mujoco() {
    compare mujoco --seeds 3 --algos sac --envs Hopper-v5 HalfCheetah-v5 --steps 60000 --eval-freq 10000
}

mobile() {
    compare mobile --seeds 3 --algos ppo --envs mobile-medium-central-v0 --gym-packages mobile_env \
        --conf-file benchmarks/ppo.yml --eval-freq 50000 --eval-episodes 20
}

qrdqn() {
    compare classic --seeds 5 --until-solved --algos qrdqn --envs CartPole-v1 Acrobot-v1 --eval-freq 500
    compare classic --seeds 5 --until-solved --algos qrdqn --envs MountainCar-v0 --eval-freq 1000
}

discount() {
    compare discount --seeds 3 --algos dqn:gamma=0.9 dqn:gamma=0.99 dqn:gamma=0.999 \
        --envs HeavenAndHell-v0 LostSalesInventory-v0 --eval-freq 10000 --conf-file benchmarks/dqn.yml
}

[ $# -gt 0 ] || set -- classic pendulum mujoco mobile qrdqn discount
for study in "$@"; do
    "$study"
done
