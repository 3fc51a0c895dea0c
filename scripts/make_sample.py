"""Writes a small captioned shard from the photos that ship inside scikit-image.

The photos are public domain or CC0, and each one's JSON member credits it. The captions are model-labelled.
"""

import io
import sys
from importlib import resources
from pathlib import Path

import webdataset
from PIL import Image

PHOTOS = {
    "astronaut.png": ("An astronaut in an orange suit smiles in front of a flag.", "NASA, public domain"),
    "chelsea.png": ("A close view of a tabby cat with green eyes.", "Stefan van der Walt, CC0"),
    "coffee.png": ("An espresso in a red cup, with a spoon on the saucer.", "Rachel Michetti, CC0"),
    "rocket.jpg": ("A rocket stands on its lit launch pad at dusk.", "SpaceX, public domain"),
    "hubble_deep_field.jpg": ("Hundreds of distant galaxies in a black sky.", "NASA, public domain"),
    "camera.png": ("A man in a dark coat looks through a camera on a tripod.", "Lav Varshney, CC0"),
    "retina.jpg": ("The retina of a human eye, with its blood vessels.", "Mikael Häggström, CC0"),
    "brick.png": ("A grey brick wall, seen at an angle.", "CC0Textures, CC0"),
}


def write_sample(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with open(partial, "wb") as file, webdataset.TarWriter(file, mtime=0) as writer:
        for name, (caption, credit) in PHOTOS.items():
            data = (resources.files("skimage.data") / name).read_bytes()
            if not name.endswith(".jpg"):
                buffer = io.BytesIO()
                Image.open(io.BytesIO(data)).convert("RGB").save(buffer, "JPEG", quality=95)
                data = buffer.getvalue()
            writer.write({"__key__": Path(name).stem, "jpg": data, "txt": caption, "json": {"credit": credit}})
    partial.rename(path)


if __name__ == "__main__":
    write_sample(Path(sys.argv[1]))
