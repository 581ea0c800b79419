"""Reads a compiled kernel's inner loops, and works out which banks of shared memory they touch."""

import re

import numpy as np

#: Shared memory has this many banks, each a word wide.
BANKS = 32
WORD = 4


_OPERATIONS = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "neg": np.negative,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "bfe.u": lambda a, first, bits: a >> first & (1 << bits) - 1,
    "bfe.s": lambda a, first, bits: a << 64 - first - bits >> 64 - bits,
    "selp": lambda a, b, choice: np.where(choice, a, b),
    "setp.eq": np.equal,
    "setp.ne": np.not_equal,
    "setp.gt": np.greater,
    "setp.lt": np.less,
}


class Ptx:
    """A kernel's text, with each thread's integer registers as a loop's first turn has them."""

    def __init__(self, text):
        self._text, self._definitions = text, {}
        threads = int(re.search(r"\.reqntid (\d+)", text)[1])
        self._values = {"%tid.x": np.arange(threads), "global_smem": 0}
        for name, register, operands in re.findall(r"^\s+([\w.]+)\s+(%\w+), (.*);", text, re.M):
            self._definitions.setdefault(register, (name, operands.split(", ")))

    def inner_loops(self):
        """The text of each loop that holds no other, up to its first branch."""
        return re.findall(r"Inner Loop Header(.*?)\bbra\b", self._text, re.S)

    def _value(self, operand):
        if operand in self._values:
            return self._values[operand]
        if not operand.startswith("%"):
            return int(operand, 0)
        self._values[operand] = 0  # a counter that depends on itself is the same for all threads
        name, operands = self._definitions[operand]
        (operation,) = (each for key, each in _OPERATIONS.items() if name.startswith(key))
        self._values[operand] = operation(*map(self._value, operands))
        return self._values[operand]

    def worst_conflict(self, loop):
        """The most turns that an access to shared memory takes in a loop. One is the least."""
        loads = re.findall(r"ld\.shared(?:\.v(\d))?\.[bf](\d+)\s[^\[]*\[(.*?)\]", loop)
        copies = re.findall(r"cp\.async\.c[ag]\.shared\.global \[(.*?)\], \[.*?\], (\w+)", loop)
        accesses = [(text, int(count or 1) * int(bits) // 8) for count, bits, text in loads]
        accesses += [(text, int(size, 0)) for text, size in copies]
        assert len(accesses) == loop.count(".shared"), "an access was not understood"
        return max(conflict(self._addresses(text), size) for text, size in accesses)

    def _addresses(self, text):
        return sum(map(self._value, text.replace(" ", "").split("+")), 0 * self._values["%tid.x"])


def conflict(addresses, size):
    """The most distinct words in one bank, among the threads that are served together.

    Those are as many neighbors as ask for 128 bytes: a warp, or a half or a quarter of it.
    """
    words = max(size // WORD, 1)
    together = (addresses[:, None] // WORD + np.arange(words)).reshape(-1, BANKS)
    return max(int(np.bincount(np.unique(each) % BANKS).max()) for each in together)


def copies_in_flight(loop):
    """How many groups of copies to shared memory may still be under way while a loop computes."""
    return min(map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", loop)), default=0)
