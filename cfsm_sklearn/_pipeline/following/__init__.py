"""Keeps fitted transformers equal to a fresh fit as rows come and go.

Each transformer has a *follower*. One that knows its transformer keeps a small summary of the rows
held, and updates it from the rows that change. Any other fits its transformer again. Either says
which held rows now have other features, and only those are written again.

A summary is never saved. A follower that has none makes it from the rows held, and compares it with
its transformer.
"""
