"""Video: each frame is one H.264 packet, in the record of its own step.

A *chain* is a keyframe and the frames that depend on it: consecutive steps of one episode, for one field.

    stored       the stored value: a header that names its chain and its place there, and the packet. Start here
    bitstream    checks a packet's structure and dimensions before a decoder sees it
    codec        `ChainEncoder` and `ChainDecoder`. Only they need PyAV, which they import when one is made

`client/producer/video.py` decides where chains start. An encoder or a decoder is for one thread at a time.
"""
