# Recaptioned CC12M tars as latents and 40 CLIP tokens, for the export npz.
#   latent       float16  4x32x32
#   clip_tokens  int32    40
filter: {need_caption: true}
image: {size: 256, crop: resize-center, resample: bicubic}
vae: {model: stabilityai/sd-vae-ft-mse, latent: sample, normalize: true}
text:
  clip: {model: openai/clip-vit-base-patch32, max_length: 40, outputs: [tokens]}
