"""Five ways in which order goes wrong. Each module has a `naive` app, a correct `app`, `messages` and a `check`."""
