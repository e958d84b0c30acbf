"""Runs inside a guest, beside toy.py: the small TCP engine, with ranks that sleep through their work as if on a GPU.

An emulated CPU that computes takes a whole core of the host, and leaves the guests too little to keep time with.
"""

import time

import toy


class Offloading(toy.Rank):
    def _compute(self, tokens):
        time.sleep(self._compute_s)


toy.Rank = Offloading
toy.main()
