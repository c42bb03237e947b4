"""A round's second step: send tasks, then decode and check the updates."""
