# A URL list as unscaled SDXL latents with CLIP ViT-L/14's embedding, for the export hdf5.
#   latent       float16  4x32x32
#   clip_pooled  float16  768
source:
  strip: false
  download:
    resize_mode: center_crop
    image_size: 256
    downscale_interpolation: area
    upscale_interpolation: lanczos
    encode_quality: 95
image: {size: 256, crop: center}
vae: {model: madebyollin/sdxl-vae-fp16-fix, latent: sample, normalize: false}
text:
  clip: {model: "open_clip:ViT-L-14/openai", max_length: 77, projected: true, outputs: [pooled]}
