# A task without an entry gets `default`. Entries are not merged.

default:
  policy: MlpPolicy
  n_timesteps: 50000

# Untuned: the data and update budget of the zoo's DQN.
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  buffer_size: 100000
  learning_rate: !!float 1e-4
  batch_size: 32
  learning_starts: 20000
  train_freq: 32
  gradient_steps: 8
