#!/usr/bin/env bash
# Train EVAL. Name the studies to run, or none for all of them. Finished runs are not repeated.
# The defaults and hyperparams/ were tuned on seeds below 100.
set -euo pipefail
cd "$(dirname "$0")/.."
source benchmarks/compare.sh

PYTHON=${PYTHON:-.venv/bin/python}

solve() {
    compare "$@" --until-solved --no-eval-at-start
}

suite() {
    "$PYTHON" benchmarks/suite.py --first-seed 100 --jobs "${JOBS:-2}" --write "$@"
}

classic() {
    solve classic --seeds 5 --algos eval:default eval --envs CartPole-v1 Acrobot-v1 --steps 15000 --eval-freq 500
    solve classic --seeds 5 --algos eval:default eval --envs MountainCar-v0 --steps 25000 --eval-freq 1000
    solve classic --first-seed 140 --seeds 15 --algos eval:default --envs LunarLander-v3 --steps 48000 --eval-freq 4000
    solve continuous --seeds 5 --algos eval:default --envs Pendulum-v1 --steps 8000 --eval-freq 250
    solve continuous --seeds 3 --algos eval:default --envs MountainCarContinuous-v0 --steps 15000 --eval-freq 1000
}

carried_over() {
    local zoo
    zoo=$("$PYTHON" -c "import rl_zoo3; print(rl_zoo3.__path__[0])")/hyperparams
    local flags=(carried-over --seeds 3 --eval-freq 1000)
    solve "${flags[@]}" --algos eval --conf-file "$zoo/dqn.yml" --envs CartPole-v1 Acrobot-v1 MountainCar-v0
    solve "${flags[@]}" --algos eval --conf-file "$zoo/dqn.yml" --envs LunarLander-v3 --eval-freq 4000
    solve "${flags[@]}" --algos eval --conf-file "$zoo/sac.yml" --envs Pendulum-v1 MountainCarContinuous-v0
    # The variant's option changes nothing, and only gives these runs a label of their own.
    solve "${flags[@]}" --algos eval:tau=0.005 --conf-file benchmarks/sac_defaults.yml --envs Pendulum-v1
}

mujoco() {
    local flags=(--algos eval:default,compile=True --eval-freq 10000 --eval-episodes 5 --no-eval-at-start)
    compare mujoco "${flags[@]}" --first-seed 130 --seeds 3 --steps 50000 --envs {Hopper,Walker2d,HalfCheetah,Swimmer}-v5
    compare mujoco "${flags[@]}" --first-seed 130 --seeds 1 --steps 200000 --envs Ant-v5
    compare mujoco "${flags[@]}" --first-seed 131 --seeds 2 --steps 50000 --envs Ant-v5
    compare mujoco "${flags[@]}" --first-seed 140 --seeds 3 --steps 100000 --envs Humanoid-v5
}

mobile() {
    compare mobile --seeds 3 --algos eval:default,compile=True --gym-packages benchmarks.suite_tasks \
        --envs Suite/MobileMedium-v0 --steps 50000 --eval-freq 25000 --eval-episodes 20 --no-eval-at-start
}

families() {
    suite episodes eval:default,compile=True --families wait route plan quit
    suite classic --families HeavenAndHell TerminatingPendulum --first-seed 110
    suite mazes eval:default,compile=True --families Empty DoorKey FrozenLake8x8 --first-seed 110
    suite minatar eval:default,compile=True --families minatar --instances 1
    suite endless eval:default,compile=True --families endless
    suite regulators eval:default,compile=True --families regulator
    suite switches eval:default,compile=True --families switches pairs
    suite combinatorial eval:default,compile=True --families products 20-products mobile-small --instances 1
    suite heads eval:default,compile=True{,",policy_kwargs=dict(head='independent')",",policy_kwargs=dict(head='joint')"} \
        --families products --instances 1 --out benchmarks/data/suite/combinatorial
}

ablation() {
    "$PYTHON" benchmarks/ablation.py --instances 1 --jobs "${JOBS:-2}" \
        --without DoorKey FrozenLake8x8 LunarLander MountainCarContinuous TerminatingPendulum {route,plan}-drawn
}

[ $# -gt 0 ] || set -- classic carried_over mujoco mobile families ablation
for study in "$@"; do
    "$study"
done
