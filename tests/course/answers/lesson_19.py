from tests.course.answers import Answers

PIECES = "gate[own], up[own], down[:, own]"
OWN = "slice(rank * share, (rank + 1) * share)"
READS = "tensor * (tensor - 1)"
HANDED_ON = "(stages - 1) * tensor"
IF_LARGE, IF_SLOW, OTHERWISE = 'return "pipeline"', 'return "tensor"', 'return "replicas"'
CHOICES = f"{IF_LARGE}\n    if bandwidth / size < wanted:\n        {IF_SLOW}"
BOTH_COUNTS = f"{READS}\n    handed_on = {HANDED_ON}"


def mlp_and_rank(random):
    share, ranks, hidden = random.integers(1, [5, 5, 7]).tolist()
    gate, up = random.normal(size=(2, share * ranks, hidden))
    return gate, up, random.normal(size=(hidden, share * ranks)), int(random.integers(ranks)), ranks


def model_and_split(random):
    return random.integers(1, [100, 20, 6, 6]).tolist()


def service(random):
    size, memory, bandwidth, wanted = (2.0 ** random.integers(0, [4, 5, 5, 5])).tolist()
    return size, memory, bandwidth, wanted / 4


ANSWERS = {
    "cut-mlp": Answers(
        mlp_and_rank,
        right=[
            "def f(g, u, d, r, n): return [np.split(g, n)[r], np.split(u, n)[r], np.split(d, n, axis=1)[r]]",
            """
def f(gate, up, down, rank, ranks):
    own = np.arange(down.shape[1]).reshape(ranks, -1)[rank]
    return gate[own], up[own], down.T[own].T
""",
        ],
        mistakes=[
            ("down[:, own]", "down[own]", "down is cut by its outputs"),
            (PIECES, "gate[:, own], up[:, own], down[own]", "cut by their inputs"),
            (PIECES, "gate[:, own], up[:, own], down[:, own]", "cut by their inputs"),
            ("down[:, own]", "down", "down is left whole"),
            ("up[own]", "up", "up is left whole"),
            ("gate[own], up[own]", "up[own], gate[own]", "changed places"),
            (OWN, "slice(share)", "Every rank gets the first"),
            (OWN, "slice(rank, rank + share)", "overlap"),
            (OWN, "slice((rank - 1) * share, rank * share)", "count from 0"),
            ("len(gate)", "gate.shape[1]", "comes from hidden"),
            (OWN, "slice(rank, None, ranks)", "unbroken run"),
        ],
    ),
    "count-bytes": Answers(
        model_and_split,
        right=[
            "def f(h, n, t, p): return 4.0 * h * t * (2 * n * (t - 1) + p - 1)",
            """
def f(hidden, layers, tensor, stages):
    row = np.zeros(hidden, np.float32).nbytes
    pairs = [(a, b) for a in range(tensor) for b in range(tensor) if a != b]
    return sum(row for _ in pairs * layers * 2) + sum(row * tensor for _ in range(1, stages))
""",
        ],
        mistakes=[
            (" * 4", "", "counts numbers"),
            (" * 4", " * 2", "even if the weights"),
            ("2 * layers", "layers", "two sums"),
            ("2 * layers", "2 * layers * stages", "whole model's"),
            ("2 * layers", "2 * layers / stages", "whole model's"),
            ("2 * layers", "2 * (layers // stages)", "whole model's"),
            (READS, "tensor * tensor", "its own partial result"),
            (READS, "(tensor - 1)", "what one rank reads"),
            (BOTH_COUNTS, "(tensor - 1)\n    handed_on = stages - 1", "what one rank reads"),
            (READS, "tensor", "what the ranks write"),
            (HANDED_ON, "stages * tensor", "one boundary fewer"),
            (HANDED_ON, "stages", "one boundary fewer"),
            (HANDED_ON, "stages - 1", "Every rank of a stage"),
            (HANDED_ON, "0", "Only the sums"),
        ],
    ),
    "choose-split": Answers(
        service,
        right=[
            'def f(s, m, b, w): return ("replicas" if w * s <= b else "tensor") if s <= m else "pipeline"',
            """
def f(size, memory, bandwidth, wanted):
    machines, sockets = np.ceil([size / memory, size * wanted / bandwidth])
    return "pipeline" if machines > 1 else "tensor" if sockets > 1 else "replicas"
""",
        ],
        mistakes=[
            (IF_LARGE, OTHERWISE, "holds the whole model"),
            (f"if size > memory:\n        {IF_LARGE}\n    ", "", "holds the whole model"),
            ("size > memory", "size > memory and bandwidth / size < wanted", "holds the whole model"),
            (IF_LARGE, IF_SLOW, "waits for the network"),
            ("size > memory", "size > memory and bandwidth / size >= wanted", "memory first"),
            (IF_SLOW, IF_LARGE, "no answer faster"),
            (
                CHOICES,
                f"{IF_SLOW}\n    if bandwidth / size < wanted:\n        {IF_LARGE}",
                "no answer faster",
            ),
            (IF_SLOW, OTHERWISE, "make none faster"),
            (OTHERWISE, IF_SLOW, "needs no split"),
            (OTHERWISE, IF_LARGE, "needs no split"),
            ("bandwidth / size <", "size / bandwidth <", "seconds that a token takes"),
            ("bandwidth / size <", "size / bandwidth >", "seconds that a token takes"),
            ("size > memory", "size >= memory", "exactly `memory`"),
            ("< wanted", "<= wanted", "exactly `wanted`"),
        ],
        draws=300,
    ),
}
