"""`events.lock`, and the judgement of today's event classes against such a file.

    classes -> introspection -> Lock <- lock.py <- events.lock
                                 |
                    judgement: who writes, and who reads?
                                 |
                    comparison: can this schema read that one?

Start with `judgement.py`. Whether a name or a single value can be read is never decided here:
`probes.py` asks the decoder that handlers use, so the two cannot drift apart.
"""
