# Stable-Baselines3's own settings. They take less time a step than the zoo's for MuJoCo.
default:
  policy: MlpPolicy
  n_timesteps: 1000000
