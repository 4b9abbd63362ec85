# EVAL on MinAtar, with the network that DQN has in dqn.yml and a layer of its own on top.

MinAtar/Breakout-v1:
  n_timesteps: 100000
  policy: MlpPolicy
  policy_kwargs: "dict(features_extractor_class=get_class_by_name('benchmarks.minatar_task.MinAtarCNN'), net_arch=[128])"
  gradient_steps: 16
  batch_size: 64
