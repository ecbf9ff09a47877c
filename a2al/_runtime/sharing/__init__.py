"""A node that several processes share, which is what `Node(shared=True)` opens.

One process is the *owner*. It has the data folder and the port, and runs the node as any other is run. Every
process, the owner's too, holds proxies of the public objects. A proxy's async method is forwarded to the
owner over a Unix socket, and is called there on the real object. When the owner ends, another process opens
the node, and the calls that had no answer are made again.

HTTP and the users' apps run in each process, on streams whose bytes the owner forwards.

Start with `process`. Then read `client`, and `session`, which is its counterpart at the owner.

    process     one process's part: finding or becoming the owner, and leaving
    client      its dealings with the owner
    proxies     the public classes as each process has them
    calls       a process's calls that await an answer
    streams     a stream as a process has it
    state       what a process knows of the node without asking

    owner       the owner's part: accepting processes, and tidying up after those that have gone
    session     the owner's dealings with one process
    forwarder   the owner's end of one forwarded stream
    admission   when a new call has to wait, because a process is starting or the owner is leaving

    methods     the few methods that need more than being called
    references  how an object of the owner's is named, and how arguments and results are pickled
    link        the frames that pass between a process and the owner, and their socket
    folder      the locks by which processes know of each other
"""
