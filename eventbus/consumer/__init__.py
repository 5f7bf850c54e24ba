"""Runs a subscriber: joins the engine to a broker, the database and the executors.

    BrokerThread <--> EngineLoop <--> StoreThread
    polls, commits      |  ^          claims partitions, writes dead letters
                        v  |
                     ExecutorSet      your handlers

Start with `service`, which starts these threads, and then `loop`, which owns the engine.
"""
