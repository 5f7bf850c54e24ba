"""Answers "what happened to order 123?", for the console and for `eventbus trace`.

Start with `search.py`. It makes the `Story` of `story.py`, which `wording.py` puts into words.
"""
