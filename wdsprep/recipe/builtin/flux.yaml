# FLUX.1: unpacked latents in buckets of one megapixel, CLIP's pooled output, and T5's tokens.
#   latent       float16  16x128x128
#   clip_pooled  float16  768
#   t5_tokens    int32    512
# T5's states take another 4 MiB a sample: --set text.t5.outputs=tokens,hidden
image: {size: 1024, crop: resize-center, buckets: {step: 64}}
vae: {model: black-forest-labs/FLUX.1-dev, subfolder: vae}
text:
  clip:
    model: black-forest-labs/FLUX.1-dev
    subfolder: text_encoder
    max_length: 77
    attention_mask: false
    projected: false
    outputs: [pooled]
  t5:
    model: black-forest-labs/FLUX.1-dev
    subfolder: text_encoder_2
    max_length: 512
    attention_mask: false
    outputs: [tokens]
