"""The generator, discriminator and data set of rosinality's stylegan2-pytorch."""
