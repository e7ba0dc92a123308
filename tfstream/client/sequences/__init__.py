"""Sequences: a step's neighbours in its episode, for `Reader` and `Replay`. Start at `window`.

    window       `Window`: which steps a draw has, for which fields, and which id and counter make a sequence
    linker       `Linker`: finds the step before each new step. It keeps only the newest step of each sequence
    step_links   `StepLinks`: the links of every stored step, to widen any step to its window
    window_scan  `WindowScan`: finds the windows of a range in the order in which they became whole
    fetching     fetches and decodes the values of windows, and makes their batch
    orphans      `Orphans`: finds the video frames whose keyframe is gone, so that they can be left out
    sliding      `SlidingArray`: an array over a range of offsets that moves forward

A window is passed around as a *row* of offsets: from `before` steps before its current step to `after` steps after it.
Where the sequence runs out, the row repeats its first or last offset. Everything runs on the caller's thread.
"""
