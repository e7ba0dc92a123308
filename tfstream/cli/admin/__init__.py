"""Commands that run a daemon, and look after its streams and files.

serve, keygen           the daemon, and the keys that encrypt its connections
finish, forward         end a stream, or copy it to another daemon
verify, repair, index   work on files, and ask no daemon
"""
