"""Models behind one interface, `base.Encoder`.

A new kind is a file with an `EncoderSpec` and an `Encoder` in it, and a line here.
"""

# The recipe's sections that hold encoders by name, each with the MODULE:CLASS of its entries.
SECTIONS = {
    "text": "wdsprep.encoders.text:TextSpec",
    "vision": "wdsprep.encoders.vision:VisionSpec",
    "custom": "wdsprep.encoders.custom:CustomSpec",
    "scorers": "wdsprep.encoders.scorers:ScorerSpec",
    "captioners": "wdsprep.encoders.captioner:CaptionerSpec",
}
