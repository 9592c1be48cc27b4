"""NVIDIA's StyleGAN2, with the discriminator and the augmentation that StyleGAN3 uses too."""
