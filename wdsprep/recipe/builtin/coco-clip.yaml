# Shuffled COCO as mean latents with CLIP's states and pooled output, for the export npy.
#   latent       float16  4x32x32
#   clip_hidden  float16  40x512
#   clip_pooled  float16  512
source:
  coco: {member: annotations/captions_train2014.json, captions: first, shuffle: 0}
  strip: false
  download: {retries: 2}
limit: 85000
image: {size: 256, crop: center, resample: bicubic}
vae: {model: stabilityai/sd-vae-ft-mse, latent: mean, normalize: true}
text:
  clip:
    model: openai/clip-vit-base-patch32
    max_length: 40
    attention_mask: true
    padding: computed
    projected: false
    outputs: [hidden, pooled]
