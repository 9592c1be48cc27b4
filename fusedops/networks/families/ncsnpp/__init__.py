"""NCSN++ and DDPM++, the U-Nets of score-based diffusion models (Song et al., 2021)."""
