"""Who holds which block of the paged KV cache. The keys and values themselves are the model's."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable

from lab.engine.sequence import Sequence
from lab.kernels.abi import BLOCK


class BlockPool:
    """Each block is in use (by one sequence or several), idle (kept for its prefix), or empty.

    An idle block is overwritten only when none is empty. A block costs memory once it is first written,
    so a long-running server grows until its cache is full, and no further.
    """

    def __init__(self, size: int, prefix_caching: bool) -> None:
        self.size, self.prefix_caching = size, prefix_caching
        self._empty = list(reversed(range(size)))  # A stack: the last block freed is the next one used.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Oldest first.
        self._users: Counter[int] = Counter()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """A block's contents depend on every token up to its end, so each key includes the last."""
        keys = sequence.block_keys
        while len(keys) <= index:
            tokens = array("i", sequence.tokens[len(keys) * BLOCK : (len(keys) + 1) * BLOCK])
            keys.append(hashlib.sha256(b"".join(keys[-1:]) + tokens.tobytes()).digest())
        return keys[index]

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Start a sequence on the blocks that others have already computed for it."""
        for index in range(sequence.first_needing_logits // BLOCK if self.prefix_caching else 0):
            if (block := self._block_of.get(self._key(sequence, index))) is None:
                break
            self._idle.pop(block, None)
            self._users[block] += 1
            sequence.blocks.append(block)
        sequence.computed = len(sequence.blocks) * BLOCK

    def share_full_blocks(self, leader: Sequence, follower: Sequence) -> None:
        """Start a sequence on another's blocks. Not on a part-filled one: each will write its own there."""
        follower.blocks = leader.blocks[: leader.computed // BLOCK]
        follower.computed = len(follower.blocks) * BLOCK
        self._users.update(follower.blocks)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give a sequence room for `tokens` in all, if there is that much."""
        needed = -(-tokens // BLOCK) - len(sequence.blocks)
        if needed <= 0:  # As in 31 steps of 32.
            return True
        if needed > self.free:
            return False
        for _ in range(needed):
            if self._empty:
                block = self._empty.pop()
            else:
                block, _ = self._idle.popitem(last=False)
                del self._block_of[self._key_of.pop(block)]
            self._users[block] = 1
            sequence.blocks.append(block)
        return True

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that `count` more tokens are in the cache, and offer the blocks they filled to others."""
        filled = range(sequence.computed // BLOCK, (sequence.computed + count) // BLOCK)
        sequence.computed += count
        for index in filled if self.prefix_caching else ():
            key, block = self._key(sequence, index), sequence.blocks[index]
            if self._block_of.setdefault(key, block) == block:
                self._key_of[block] = key

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # A prefix's end is worth less than its start.
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        sequence.blocks, sequence.computed = [], 0

    def check(self, sequences: Iterable[Sequence]) -> None:
        """Assert that the books balance, given every sequence that may hold a block."""
        assert self._users == Counter(block for sequence in sequences for block in sequence.blocks)
        assert sorted([*self._empty, *self._idle, *self._users]) == list(range(self.size))
        assert {block: key for key, block in self._block_of.items()} == self._key_of
        assert self._idle.keys() <= self._key_of.keys() <= self._idle.keys() | self._users.keys()
