"""Reinforcement learning: grow trees of attempts, and train on how each step compares with its siblings."""
