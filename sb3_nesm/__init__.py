"""Average-reward reinforcement learning for Stable-Baselines3."""

from sb3_nesm import envs, exact
from sb3_nesm.algorithm import EVAL
from sb3_nesm.arguments import PAPER
from sb3_nesm.callbacks import PPICallback, RateEvalCallback
from sb3_nesm.evaluation import evaluate_rate
from sb3_nesm.export import export_onnx

__all__ = ["EVAL", "PAPER", "PPICallback", "RateEvalCallback", "envs", "evaluate_rate", "exact", "export_onnx"]
