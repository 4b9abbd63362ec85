"""Average-reward reinforcement learning for Stable-Baselines3."""
