"""Lesson 16's Python. Its C++ is tried in test_many_cores.py."""

from tests.course.answers import Answers

LAW = "1 / (serial + (1 - serial) / cores)"
COST = "machines * price / millions_an_hour"

ANSWERS = {
    "amdahl": Answers(
        lambda random: (random.choice([0, 1, *random.random(6)]).item(), int(random.integers(1, 99))),
        right=[
            "def f(serial, cores): return cores / (1 + serial * (cores - 1))",
            "def f(s, n): return np.reciprocal(np.sum([s, (1 - s) / n]))",
        ],
        mistakes=[
            (LAW, "serial + (1 - serial) / cores", "1 over it"),
            (LAW, "1 / (1 - serial + serial / cores)", "swapped"),
            ("(1 - serial)", "1", "counted twice"),
            (LAW, "serial + (1 - serial) * cores", "averages"),
            (LAW, f"round({LAW}, 2)", "without rounding"),
        ],
    ),
    "size-and-price": Answers(
        lambda random: random.uniform([0.1, 0.1, 10, 0.1, 0.3], [30, 2, 300, 5, 0.9]).tolist(),
        right=[
            "def f(r, s, t, price, busy): return [n := -(-r * s // busy), n * price / (0.0036 * r * t)]",
            """
def f(rate, seconds, tokens, price, busiest):
    machines = 1
    while machines * busiest < rate * seconds:
        machines += 1
    return machines, 1e6 * machines * (price / 3600) / (rate * tokens)
""",
        ],
        mistakes=[
            (" / busiest", "", "all the time"),
            (" / busiest", " * busiest", "not fewer"),
            ("math.ceil", "int", "is rounded down"),
            ("math.ceil", "round", "sometimes rounded down"),
            ("math.ceil", "", "part of a machine"),
            ("machines * price", "price", "one machine"),
            ("math.ceil", "1 + int", "one machine too many"),
            (" / millions_an_hour", "", "bill for an hour"),
            (COST, f"round({COST}, 2)", "without rounding"),
            (" * 3600", "", "An hour has 3600"),
        ],
    ),
}
