# SDXL: latents in buckets of one megapixel, both CLIPs' next-to-last states, and the pooled embedding.
#   latent         float16  4x128x128
#   clip_l_hidden  float16  77x768
#   clip_g_hidden  float16  77x1280
#   clip_g_pooled  float16  1280
image: {size: 1024, crop: resize-center, buckets: {step: 64}}
# SDXL's own VAE overflows in fp16; this one is its fine-tune that does not.
vae: {model: madebyollin/sdxl-vae-fp16-fix}
text:
  clip_l: &clip
    model: stabilityai/stable-diffusion-xl-base-1.0
    subfolder: text_encoder
    max_length: 77
    attention_mask: false
    layer: -2
    final_norm: false
    outputs: [hidden]
  clip_g:
    <<: *clip
    subfolder: text_encoder_2
    projected: true
    outputs: [hidden, pooled]
