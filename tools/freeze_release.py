"""Stores what a release left with its users, so that tests/released/ can try it on later code.

    python tools/freeze_release.py COMMIT

makes tests/released/COMMIT/ and tests/released/copies/COMMIT.json, unless they are there. Every stored file
is written by that commit's own code, on a tiny model, except that `lab challenge` scores on the default one.
The folder also needs a program.py, written by hand from that commit's manual.
"""

import ast
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat

PROJECT = Path(__file__).resolve().parent.parent
RELEASED = PROJECT / "tests/released"
# Patterns, from the workspace. docs/formats.md describes each file.
STORED = [".lab-workspace.json", "05-bf16-failure.ipynb", "07-false-cast.mine-1.ipynb", "glossary.md"]
STORED += ["progress.json", "copies/bf16/.lab-copy.json", "report.json", "class.html", "class.csv"]
STORED += ["benchmark.json", "endpoint.json", "load.json", "rates.json", "accuracy.json"]
STORED += ["profile.json", "trace.json", "cache/bfloat16/*.json", "quantized/*", "quantized-answers.json"]
STORED += ["answers/*/*.md", "my_engine/*.*", "challenge/history.json", "challenge/*/*.*", "score.json"]
STORED += ["replay.json", "state/*/held-solutions.json"]
TEXT = "The kettle sings at six, and the cat walks in at seven. " * 8
REQUEST = {"messages": [{"role": "user", "content": "When does the kettle sing?"}], "expected": "At six"}

# A learner who solves one exercise at the second try, reads another's solution, and is stuck on a third.
# They also change their mind about a prediction.
LEARNER = """
from lab.course import predict
from lab.course.exercises import check, hint, solution
from tests.support import save_tiny_model

save_tiny_model("tiny", max_position_embeddings=1024)
assert not check("find-slot", lambda table, position: (position // 32, position % 32))
assert check("find-slot", lambda table, position: (table[position // 32], position % 32))
solution("cache-size")
hint("plan-step")
hint("plan-step")
assert not check("plan-step", lambda pending, budget: list(pending))
for button in predict("weather", "Rain", "Sun").buttons.values():
    button.click()
"""

# A ledger with every field in use: one fix waits from an earlier copy, and one cell is held back.
LEDGER = """
from lab.course import my_copy

copy = my_copy("bf16")
copy.write("ask-the-library", "    pass  # From the copy before.")
copy.renew(keep_fixes=True)
copy.write("choose-at-run-time", "    cpu = detect()")
region = copy.region("choose-at-run-time")
region.path.write_text(region.holding("    cpu = detect()  # From the editor."))
copy.write("choose-at-run-time", "    cpu = detect()  # From the cell.")
"""

# Few machines have a slow bfloat16, so the CPU, its compiler flags and its peaks are made up.
DECISION = """
import os
from dataclasses import replace
from lab.cpu import VARIANTS, parse
from lab.kernels.widening import settle

os.environ.update(LAB_CACHE_DIR="cache", LAB_BFLOAT16="auto")
cpu = parse("Architecture: aarch64\\nModel name: Example\\nFlags: fp asimd asimddp i8mm bf16\\n")
variant = replace(VARIANTS["neon_bf16"], flags=("-march=example",))
settle(cpu, variant, lambda: {"float32": 100e9, "bfloat16": 50e9})
"""

# `lab quantize` records a folder's whole path, but only the id of a hub model. So the source is put in a
# hub cache. Rows of 128 have two groups, and rows of 96 have one scale each.
SOURCE = """
from pathlib import Path
from tests.support import save_tiny_model

cached, commit = Path("hub/models--example--tiny"), "0" * 40
sizes = {"hidden_size": 128, "intermediate_size": 96, "max_position_embeddings": 64}
save_tiny_model(cached / "snapshots" / commit, stored_as="bfloat16", tie_word_embeddings=True, **sizes)
(cached / "refs").mkdir()
(cached / "refs/main").write_text(commit)
"""

# Each greedy token of an answer, with the two likeliest there. Their gap says if another CPU must agree.
ANSWERS = """
import json
from pathlib import Path
from lab import LLM, SamplingParams

llm, answers = LLM("quantized", dtype="float32"), []
params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=2)
for result in llm.generate(["The kettle sings", "0123456789", "Seven cats walk in"], params, use_tqdm=False):
    (answer,) = result.outputs
    answers.append({
        "prompt": result.prompt,
        "prompt_token_ids": result.prompt_token_ids,
        "token_ids": answer.token_ids,
        "logprobs": [{token: entry.logprob for token, entry in table.items()} for table in answer.logprobs],
    })
Path("quantized-answers.json").write_text(json.dumps(answers, indent=1) + "\\n")
"""

# What the first cell of a lesson from df624c5 does. In a copy with a ledger, the fixes then wait there.
RESTART = """
from lab.course.faults import Copy
from lab.course.faults.incidents import COPIES

for name, patches in COPIES.items():
    Copy(f"copies/{name}", *patches)
"""


class Release:
    """One commit's source, and a workspace in which to run it."""

    def __init__(self, commit: str, scratch: Path) -> None:
        self.source, self.workspace = scratch / "source", scratch / "workspace"
        self.source.mkdir()
        self.workspace.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=PROJECT)
        subprocess.run(["tar", "-x", "-C", self.source], input=archive, check=True)
        self.environment = os.environ | {"PYTHONPATH": str(self.source), "PYTHONUNBUFFERED": "1"}
        self.environment["XDG_STATE_HOME"] = str(self.workspace / "state")  # Not this account's own.
        self.tiny_models = {"LAB_MODEL": "tiny", "HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1"}

    def python(self, *arguments: str, on_real_model: bool = False) -> None:
        environment = self.environment if on_real_model else self.environment | self.tiny_models
        subprocess.run([sys.executable, *arguments], cwd=self.workspace, env=environment, check=True)

    def lab(self, command: str, on_real_model: bool = False) -> None:
        self.python("-m", "lab", *command.split(), on_real_model=on_real_model)

    @contextmanager
    def running(self, command: str, until: str) -> Iterator[str]:
        """Start a command that does not end by itself, and give what first matches `until` in its output."""
        with subprocess.Popen(
            [sys.executable, "-m", "lab", *command.split()],
            cwd=self.workspace,
            env=self.environment | self.tiny_models,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        ) as process:
            try:
                yield next(found[0] for line in process.stdout or () if (found := re.search(until, line)))
            finally:
                os.killpg(process.pid, signal.SIGTERM)


def use(release: Release) -> None:
    with release.running("start . --no-browser", until="Your workspace is"):
        pass
    release.lab("reset 7")
    (release.workspace / "learner.py").write_text(LEARNER)  # A check keeps its answer from the script's file.
    release.python("learner.py")
    for script in (LEDGER, DECISION, SOURCE):
        release.python("-c", script)
    (release.workspace / "text.txt").write_text(TEXT)
    release.lab("quantize example/tiny --output quantized --text text.txt")
    release.python("-c", ANSWERS)
    release.lab("bench --model quantized --text text.txt --formats bfloat16,int4 --json accuracy.json")
    release.lab("bench --formats bfloat16,int8 --rounds 2 --price 0.4 --json benchmark.json")
    speculating = '--speculative-config {"method":"ngram"} --prompts text.txt'
    release.lab(f"bench {speculating} --formats int8 --request-rate 50,inf --num-prompts 4 --json load.json")
    with release.running("serve --port 0", until=r"http://127\.0\.0\.1:\d+") as url:
        release.lab(f"bench --base-url {url} --concurrency 1,2 --rounds 2 --json endpoint.json")
        release.lab(f"bench --base-url {url} --max-latency 1 --num-prompts 4 --json rates.json")
    (release.workspace / "log.jsonl").write_text(json.dumps(REQUEST) + "\n")
    release.lab("bench --prompts log.jsonl --formats int8 --concurrency 1 --max-tokens 8 --json replay.json")
    release.lab("challenge --workspace . --note starter --json score.json", on_real_model=True)
    release.lab("solutions hold 5 24")
    release.lab("profile --rounds 1 --bandwidth-gb 50 --json profile.json --trace trace.json --step decode")
    release.lab("report --name learner")
    release.lab("class report.json")


def freeze_lessons(release: Release, target: Path) -> None:
    """Each lesson as a learner has it after solving it, and the starters that they began with."""
    (target / "lessons").mkdir(parents=True)
    starters = {}
    for file in sorted((release.source / "notebooks").glob("*.ipynb")):
        lesson = nbformat.read(release.workspace / file.name, as_version=4)
        stored = nbformat.read(file, as_version=4).cells
        solutions = {cell.metadata.exercise: cell.source for cell in stored if "exercise" in cell.metadata}
        for cell in lesson.cells:
            if name := cell.metadata.get("exercise"):
                starters[name], cell.source = cell.source, solutions[name]
        nbformat.write(lesson, target / "lessons" / file.name)
    (target / "starters.json").write_text(json.dumps(starters, indent=1) + "\n")


def freeze_stored_files(release: Release, target: Path) -> None:
    for pattern in STORED:
        if not (files := list(release.workspace.glob(pattern))):
            sys.exit(f"The release wrote no {pattern}.")
        for file in files:
            frozen = target / "stored" / file.relative_to(release.workspace)
            frozen.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, frozen)


def script_that_edits_copies(frozen: Path, is_solved: bool) -> str:
    """The lessons' lines that make a copy of lab or write to one, without the checks."""
    starters, script = json.loads((frozen / "starters.json").read_text()), []
    for file in sorted((frozen / "lessons").glob("*.ipynb")):
        cells = [cell for cell in nbformat.read(file, as_version=4).cells if cell.cell_type == "code"]
        if not any(re.search(r"\b(Copy|my_copy)\(", cell.source) for cell in cells):
            continue
        for cell in cells:
            name = cell.metadata.get("exercise")
            source = starters[name] if name and not is_solved else cell.source
            for statement in ast.parse(source).body:
                text = ast.get_source_segment(source, statement) or ""
                is_set_up = re.match(r'import |from |[A-Z_]+ = "|\w+ = Copy\(', text)
                if is_set_up or (name and "check(" not in text):
                    script.append(text)
    return "\n".join(script) + "\n"


def exercise_files(release: Release, script: str) -> list[Path]:
    """The ledger of each unsolved copy, and the files in which its exercises are answered."""
    files = []
    for copy in sorted((release.workspace / "copies").iterdir()):
        if (ledger := copy / ".lab-copy.json").exists():
            places = json.loads(ledger.read_text())["places"].values()
            files += [ledger, *(copy / place["file"] for place in places)]
            continue
        for name in sorted(set(re.findall(r'[A-Z_]+ = "(lab/.+)"', script))):  # Those that the lessons name.
            file, original = copy / name, release.source / name
            if file.exists() and not (original.exists() and original.read_text() == file.read_text()):
                files.append(file)
    return files


def freeze_copies(release: Release, frozen: Path, target: Path) -> None:
    """The copies as a learner has them at each stage. In JSON, no linter takes their faults for ours."""
    copies = release.workspace / "copies"

    def run_the_lessons(is_solved: bool) -> str:
        shutil.rmtree(copies, ignore_errors=True)
        script = script_that_edits_copies(frozen, is_solved)
        (release.workspace / "edit.py").write_text(
            script
        )  # Lesson 8 reads its function's source from a file.
        release.python("edit.py")
        return script

    def contents() -> dict[str, str]:
        return {str(file.relative_to(copies)): file.read_text() for file in files}

    files = exercise_files(release, run_the_lessons(is_solved=False))
    stages = {"unsolved": contents()}
    run_the_lessons(is_solved=True)
    stages["solved"] = contents()
    if any(file.name == ".lab-copy.json" for file in files):
        release.python("-c", RESTART)
        stages["restarted"] = contents()
    target.write_text(json.dumps(stages, indent=1) + "\n")


def refuse_private_words(files: list[Path], scratch: Path) -> None:
    private = [str(scratch), str(Path.home()), str(PROJECT), sys.prefix, socket.gethostname()]
    for file in filter(Path.is_file, files):
        for word in private:
            if re.search(rf"(?<!\w){re.escape(word)}(?!\w)".encode(), file.read_bytes()):
                sys.exit(f"{file.name} names this machine ({word}), so it is not frozen. Remove the cause.")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    command = ["git", "rev-parse", "--short=7", sys.argv[1]]
    commit = subprocess.check_output(command, cwd=PROJECT, text=True).strip()
    folder, copies = RELEASED / commit, RELEASED / "copies" / f"{commit}.json"
    if (folder / "lessons").exists() and copies.exists():
        sys.exit(f"{folder} is frozen already, and a frozen release never changes.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        release, staged = Release(commit, scratch), scratch / "staged"  # So that a failure leaves no half.
        if not (folder / "lessons").exists():
            use(release)
            freeze_lessons(release, staged)
            freeze_stored_files(release, staged)
            refuse_private_words(list(staged.rglob("*")), scratch)
            shutil.copytree(staged, folder, dirs_exist_ok=True)
            print(f"Wrote {folder}. Add its program.py.")
        if not copies.exists():
            freeze_copies(release, folder, scratch / copies.name)
            refuse_private_words([scratch / copies.name], scratch)
            copies.parent.mkdir(exist_ok=True)
            shutil.copyfile(scratch / copies.name, copies)
            print(f"Wrote {copies}.")


if __name__ == "__main__":
    main()
