"""The encoder behind `vae.model`: one of diffusers' VAEs, and the forms that are built from it."""

from wdsprep.encoders.vae.forms import FORMS
from wdsprep.encoders.vae.pretrained import PretrainedVae


class VaeEncoder(PretrainedVae):
    forms = FORMS
