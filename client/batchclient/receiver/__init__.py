"""Runs a `RemoteLoader`'s network code in a child process, the receiver.

grpcio copies each batch with the GIL held, which slows a trainer down. It also does not survive a fork, and
aborts on some damaged frames. So the receiver runs the driver and its policy, writes each batch into a shared
memory segment, and announces it on a socket. The trainer has no thread for this: it reads the announcements
inside `next()`, and uses the segments in place.

In the trainer:
    transport   `ChildTransport`, which replaces a receiver that dies or hangs
    link        the trainer's end of the conversation with one receiver
    prediction  the addresses that the trainer expects to need
    process     starts and ends the receiver
In the receiver, which never imports torch:
    main        the entry point, and the receiver's end of the conversation
    staging     writes batches into segments, and reuses those
In both:
    messages    the conversation, and the socket that carries it

These invariants hold:

- The receiver has no state that the trainer cannot give a new one: the settings, the description in force and
  the predicted addresses. A batch is a function of its address, so a receiver's death loses nothing.
- The receiver neither writes nor shrinks a segment from its announcement until the trainer has returned it.
- Any message may be sent or handled twice. So after a KeyboardInterrupt at any line the trainer can continue.
  At worst it fetches a batch again, and one segment is not reused.
"""
