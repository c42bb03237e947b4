"""A round's last step: evaluate its model, and write the run's folder."""
