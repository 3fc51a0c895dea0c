# The cleaned part of CC12M as latents with LLaVA's captions, for the export pt.
#   latent  float16  4x32x32
join:
  table: hf://datasets/opendiffusionai/cc12m-cleaned
  "on": url
  caption: [caption_llava_short, caption_llava]
filter: {min_side: 256, max_aspect: 1.6}
limit: 600000
image: {size: 256, crop: center, resample: bicubic}
vae: {model: stabilityai/sd-vae-ft-mse, latent: sample, normalize: true}
