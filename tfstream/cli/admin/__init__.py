"""Commands that run a daemon, and look after its streams and files.

serve, keygen           the daemon, and the keys that encrypt its connections
finish, forward         end a stream, or copy it to another daemon
seal, trim, rm          seal a shard, or delete samples or a stream; `deleting` shows what will go, and asks
verify, repair, index   work on files, and ask no daemon
"""
