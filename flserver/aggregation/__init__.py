"""A round's third step: make the next model from the updates."""
