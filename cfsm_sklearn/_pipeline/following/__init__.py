"""Keeps fitted transformers equal to a fresh fit as rows come and go, without fitting them afresh.

Each transformer has a *follower*, with a small summary of the rows held. Most calls only update the
summary, and transform the added rows. When the summary shows that a fresh fit would differ, the
follower makes a new fitted transformer, and the features of all the rows are written again.
"""
