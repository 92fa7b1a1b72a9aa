"""What to ask of which server, and when to give up. Nothing here has a thread, a socket or a clock.

`machine.Policy` is the whole of it: events and the time go in, and the actions of `messages` come out.
`network.driver` runs it against real servers, and the simulation in the tests against made-up ones.
"""
