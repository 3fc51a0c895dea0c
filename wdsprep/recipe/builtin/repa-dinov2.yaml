# Labelled images as DINOv2's patch tokens, computed as REPA does, for the export features.
#   dino_patches  float32  256x768
source: {class_folders: unless-zip}
image: {size: 256, crop: adm, as_is: [256, 512]}
vae: none
vision:
  dino:
    model: facebook/dinov2-base
    outputs: [patches]
    positions: antialias
    final_norm: repa
    class_token: repa
    store: float32
