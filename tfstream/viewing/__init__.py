"""What `tfstream view` runs: it hands a stream's samples to Rerun, the extra `view`.

    showing     the two jobs, `show` and `follow`. Start here
    choosing    which steps to show. It reads no images
    panels      what each field is drawn as
    scene       the timeline, the layout, and the drawing of samples
    outputs     where the recording goes: a file, a window, or a viewer that runs elsewhere
    web         the output for a browser

One thread reads and draws. It draws the next piece only when the output has taken the last, so no queue grows behind
a slow viewer. A live view then goes on with the newest steps.
"""
