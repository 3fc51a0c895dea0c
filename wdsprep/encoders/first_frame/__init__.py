"""The recipe's `first_latent` and `first_hidden`: what an image-to-video pipeline makes of a clip's first frame."""

from typing import Literal

from wdsprep.dataset.codecs.state_types import StateType
from wdsprep.encoders.base import EncoderSpec
from wdsprep.encoders.vae import VaeSpec
from wdsprep.media.images.spec import Frame
from wdsprep.records import Spec

# padded: the mean for the first frame and then frames of zeros, as many as the clip has.
# mean: the mean for the first frame alone.
# alone: for the first frame alone, whatever `vae.latent` asks for.
FirstLatentKind = Literal["padded", "mean", "alone"]


class FirstLatent(VaeSpec):
    """The recipe's `first_latent` together with its `vae`."""

    kind: FirstLatentKind

    @property
    def encoder_class(self) -> str:
        return "wdsprep.encoders.first_frame.latent:FirstLatentEncoder"


class FirstHiddenSpec(Spec):
    store: StateType = "float16"
    resize: Literal["pipeline", "original"] = "pipeline"  # Wan's original code does not use the pipeline's processor


class FirstHidden(FirstHiddenSpec, EncoderSpec):
    """The `first_hidden` section together with the pipeline whose image encoder it speaks of."""

    model: str

    @property
    def frame(self) -> Frame:
        return "first"

    @property
    def encoder_class(self) -> str:
        return "wdsprep.encoders.first_frame.hidden:FirstHiddenEncoder"
