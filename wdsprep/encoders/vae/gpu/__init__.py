"""The VAE rebuilt for a GPU, with Triton kernels between the convolutions."""
