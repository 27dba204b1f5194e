"""PPO on NumPy for the stock MLP policy: the same mathematics as SB3, without torch's dispatch overhead."""
