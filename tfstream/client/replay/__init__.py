"""`Replay`: random batches from a growing stream. Start at `replay`, which checks the arguments and saves the state.

A batch is made in stages:

1. Choose offsets. `pools` tracks which offsets of one source can be drawn, under the replay's rules, and `pool_set`
   keeps a pool for each source up to date. `sumtree` holds the priorities, and which samples the condition selects.
2. Draw. `sampler` decides whether a batch must wait, and draws from the pools with a seeded generator.
3. Widen each draw to its window. That is in `client.sequences`.
4. Fetch and decode, also in `sampler`. Samples that turn out to be gone leave their pool, and the batch is drawn again.

`mix` joins the batches of several replays. `saved_state` is the JSON form of `state_dict()`. Samples are drawn in
proportion to their *mass*, which is `priority ** alpha`.

One thread may draw while another updates priorities, and a `Prefetcher`'s thread fetches ahead. So `Replay` holds its
lock around every use of the sampler and the pools.
"""
