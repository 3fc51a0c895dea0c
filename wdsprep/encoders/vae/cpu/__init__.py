"""The VAE rebuilt for a CPU: `winograd` in fp32, and `fused` in bf16."""
