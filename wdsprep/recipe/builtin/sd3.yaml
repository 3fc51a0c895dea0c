# Stable Diffusion 3 and 3.5: latents in buckets of one megapixel, both CLIPs, and T5's tokens.
#   latent         float16  16x128x128
#   clip_l_hidden  float16  77x768
#   clip_l_pooled  float16  768
#   clip_g_hidden  float16  77x1280
#   clip_g_pooled  float16  1280
#   t5_tokens      int32    256
# T5's states take another 2 MiB a sample: --set text.t5.outputs=tokens,hidden
image: {size: 1024, crop: resize-center, buckets: {step: 64}}
vae: {model: stabilityai/stable-diffusion-3.5-medium, subfolder: vae}
text:
  clip_l: &clip
    model: stabilityai/stable-diffusion-3.5-medium
    subfolder: text_encoder
    max_length: 77
    attention_mask: false
    layer: -2
    final_norm: false
    projected: true
    outputs: [hidden, pooled]
  clip_g:
    <<: *clip
    subfolder: text_encoder_2
  t5:
    model: stabilityai/stable-diffusion-3.5-medium
    subfolder: text_encoder_3
    max_length: 256
    attention_mask: false
    outputs: [tokens]
