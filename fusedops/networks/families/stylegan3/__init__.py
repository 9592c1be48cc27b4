"""The generators of NVIDIA's StyleGAN3-T and -R."""
