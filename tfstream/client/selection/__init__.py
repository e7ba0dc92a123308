"""Selection: which offsets count, for readers, replays, exports and commands. Start at `condition`.

What a condition says:

    condition         `Condition`: a `where` and an `exclude` list together
    syntax            parses its text, and makes the errors that point into it
    compiler          checks it against a schema, and turns it into functions of columns. Nothing is executed as Python
    names, terms      the compiler's parts: what a name stands for, and how compiled terms are put together
    exact             comparisons and arithmetic on columns, without numpy's overflows and roundings

What it is judged on:

    blocks            reads a range's episode fields and scalar columns, a block at a time
    episode_table     `EpisodeTable`: the facts of each episode, gathered block by block
    annotation_table  `AnnotationTable`: the present value of each annotation
    inputs            presents all three to a compiled condition

Who judges:

    selector          `Selector`: any range, once, with no memory for its samples
    bitmap            `Bitmap`: a selector's verdicts at a bit for each offset, for those who plan ahead
    live              `LiveSelection`: a range that moves, whose verdicts change
    listing           lists episodes. `offset_log` holds their offsets outside memory

Everything runs on the caller's thread.
"""
