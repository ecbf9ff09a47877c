"""No async: a WSGI app, a worker thread that answers notes, and a caller of both."""

import threading

from a2al import blocking as a2al


def greeter(environ, start_response):
    """The smallest WSGI app. A Flask or Django app is served the same way."""
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [f"Hello, {a2al.caller(environ)}".encode()]


def shout_back(inbox):
    for message in inbox:  # until the node closes
        message.reply(message.text.upper(), done=True)


with (
    a2al.Node(listen="127.0.0.1:0") as first,
    a2al.Node(listen="127.0.0.1:0", bootstrap=first.address) as second,
):
    bob = first.agent("bob")
    bob.access.allow(a2al.ANYONE)
    bob.serve(greeter)
    threading.Thread(target=shout_back, args=[bob.inbox]).start()

    alice = second.agent("alice")
    print(alice.fetch(bob.aid, "/").text)
    answer = alice.notes.ask(bob.aid, "good morning", timeout=30)
    print(answer.text)
    answer.done()
