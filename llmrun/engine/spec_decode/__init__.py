"""Speculative decoding. It changes only the speed of a reply.

A draft token is accepted if it is the token that the sampler draws, so a rejected one costs a row
of the batch and nothing else.
"""
