"""How the store uses the file system. Writers and readers share these modules, and none of them starts a thread.

disk           every system call that changes a root; the crash tests replace it. Start here
ownership      new files get the owner and mode of their folder
lock           one writing process for each root and each stream
mailbox        requests to a root's writer, through files
reclaim        frees the space of deleted files that readers still hold
named_readers  the committed positions of named readers; `rank_entries` combines those of their ranks
clock          the uptime and the boot id, for ages that a wrong wall clock cannot spoil
"""
