"""A round's first step: predict each client's times, and choose whom to wait for."""
