# Stable Diffusion 1.5: latents at 512 px and CLIP's last hidden state.
#   latent        float16  4x64x64
#   clip_tokens   int32    77
#   clip_hidden   float16  77x768
image: {size: 512, crop: resize-center}
vae: {model: stable-diffusion-v1-5/stable-diffusion-v1-5, subfolder: vae}
text:
  clip:
    model: stable-diffusion-v1-5/stable-diffusion-v1-5
    subfolder: text_encoder
    max_length: 77
    attention_mask: false
    outputs: [tokens, hidden]
