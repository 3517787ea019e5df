# Stable-Baselines3's own settings.
default:
  policy: MlpPolicy
  n_timesteps: 1000000
