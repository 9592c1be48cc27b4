"""Reads StyleGAN's checkpoints into our plain networks, for `fusedops.load` and `fusedops convert`. Private."""


class CheckpointError(ValueError):
    """Its message completes a sentence that begins with the file's name."""
