# DiT and SiT on labelled images: the posterior at 256 px, mirrored too, for a fresh draw in every epoch.
#   latent       float16  8x32x32
#   latent_flip  float16  8x32x32
image: {size: 256, crop: adm, flip: true}
vae: {model: stabilityai/sd-vae-ft-mse, latent: moments}
