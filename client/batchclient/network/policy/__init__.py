"""The network policy: which batches a loader requests, from which server, and when it retries or gives up.

A batch is a pure function of its address, and servers keep no state about a job. So a request may go to any
server of the run, or to several at once, and the first complete answer is as good as any other. The policy
uses this freedom to keep the trainer supplied while servers are slow, overloaded, restarting or dead.

The policy is a state machine with no thread, socket or clock. A driver tells `machine.Policy` what has
happened and what time it is, and receives a list of actions to perform (`messages`). `network.driver` drives
it against real servers. The tests drive the same code against simulated servers, reproducibly from a seed.

Terms:

    server       One address. Several worker processes share its port.
    fleet        All the servers that the user's `servers` argument currently resolves to.
    description  A server's answer to Describe. Its signature identifies the data and the settings.
    connection   One gRPC channel. It reaches one worker, which the server's operating system picks.
    handshake    The first Describe call on a connection. It shows which worker and which data it reached.
    probe        A later Describe call, which checks that the worker still answers.
    request      One batch that the trainer will need.
    attempt      One GetBatch call for a request. A request may have up to three in flight.
    window       The requests for the trainer's next batches, in the trainer's order.
    strike       A mark against a server that failed an attempt, or lost to an attempt that was sent later.
                 A server with a strike is "suspect" until it delivers a batch. The others are "trusted".
    hedge        An extra attempt for a request that is late. The earlier attempt keeps running.
    rescue       An extra attempt for a request whose earlier attempts have failed or are probably lost.
    trial        A first attempt that is sent to a suspect server, to find out whether it has recovered.

The life of a request:

1. At startup, `fleet` resolves the servers' names and connects to a few of them. `agreement` checks that they
   would all give the same batches. Their description is then "in force" for the rest of the run.
2. The trainer asks for a batch and predicts the following ones, which fill the window (`demand`). `pacing`
   chooses the window's size and the number of attempts in flight, from the trainer's rate and recent
   latencies.
3. `routing` picks a connection, and `attempts` sends the request there.
4. If the attempt fails, the request is sent again, to another server if there is one. If the attempt is only
   late, the request is hedged. When one attempt starts to receive bytes, those that have received none are
   cancelled. When one completes, all others are cancelled.
5. The batch waits in the window until all earlier ones have arrived, and is then "announced": the driver
   queues it for the trainer.

Five rules guide the decisions:

1. A request goes to the worker that is expected to deliver it soonest, judged by recent batches (`routing`).
2. No judgement is permanent. An idle server's measured time decays towards zero until it gets work again, and
   a suspect server gets a trial after a cooldown (`state`).
3. A connection is never given up for being slow. If it sends nothing for longer than usual, it is probed, and
   it counts as "silent" only if neither the probe's answer nor any other byte arrives. It then gets no new
   work, and its requests are rescued. Any received byte resets the timer. A connection that stays silent for
   another 20 seconds is closed (`attempts`, `state`).
4. Hedges, rescues and trials share one budget, which limits the extra load on a struggling fleet
   (`budget`).
5. One server's refusal is not an error. A request fails only when every server that may still serve has
   refused it, and has then refused it again (`attempts`).

Besides rule 5, the trainer gets an error in these cases: it has waited for `timeout` seconds without any
progress; the servers refuse the handshake, or disagree about their settings at startup; eight connections
have broken during one request, which suggests a record that crashes workers; or this process cannot decode a
batch.

These invariants hold whatever the servers do:

- Batches are announced in the trainer's order, and the trainer receives each once.
- Every batch comes from a connection whose handshake showed the description in force. That description
  changes only if the `deny` list grows, and all prefetched batches are then fetched again.
- The window is limited to the batches that fit in `prefetch_bytes`, but always holds the next batch.

To read the code, start with the records in `state`, then read `machine`, `attempts`, `routing` and `fleet`.
"""
