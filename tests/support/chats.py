"""Pictures that show their numbers as a colour, and a mock server that reads them."""

import base64
import io
from collections import Counter
from types import SimpleNamespace

import kit
import numpy as np
from PIL import Image

from benchmarks.chat_server import ChatServer, completion


def photo(number, size=(48, 40)):
    return kit.saved(Image.new("RGB", size, (8 * (number % 32) + 4, 8 * (number // 32) + 4, 0)), "PNG")


def number_on(image):
    """None for any other picture, such as that with which a server is checked."""
    red, green, blue = np.asarray(image.convert("RGB")).mean((0, 1))
    return None if blue > 8 else int(red // 8) + 32 * int(green // 8)


def photos(numbers, captioned=True):
    files = {}
    for number in numbers:
        files[f"{number:03d}.png"] = photo(number)
        if captioned:
            files[f"{number:03d}.txt"] = f"alt {number}"
    return files


def write_tars(folder, count, size, captioned=True):
    for tar in range(count):
        kit.write_tar(folder / f"{tar}.tar", photos(range(tar * size, (tar + 1) * size), captioned))
    return folder


def described(numbers):
    return [f"Picture {number}." for number in numbers]


def column(out, name="long.txt"):
    return [sample[name] for sample in kit.samples(out)]


class Mock(ChatServer):
    """`rule(request)` may give another reply than the usual one, and gives `...` for that."""

    def __init__(self, model="a-model"):
        super().__init__(self._respond, model)
        self.requests, self.rule = [], lambda request: ...

    def _respond(self, body, headers):
        *parts, text = body["messages"][-1]["content"]
        files = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts]
        images = [Image.open(io.BytesIO(file)) for file in files]
        request = SimpleNamespace(body=body, headers=headers, images=images, prompt=text["text"])
        request.number = number_on(images[-1])
        self.requests.append(request)
        reply = self.rule(request)
        return completion(f"Picture {request.number}.") if reply is ... else reply

    def asked(self):
        """How often each numbered picture has been asked for since the last call."""
        requests, self.requests = self.requests, []
        return Counter(request.number for request in requests if request.number is not None)

    def fields(self, name="long", **more):
        entry = {"model": self.model, "url": self.url, "requests": 8} | more
        return {f"captioners.{name}.{field}": value for field, value in entry.items()}

    def flags(self, name="long"):
        return ["--captioner", f"{name}={self.model}", "--set", f"captioners.{name}.url={self.url}"]
