import json

import pytest

from lab import LabError
from lab.bench.prompts import read_prompts

PROMPTS = ("Where is the café, please?", 'Say "yes"; then stop.')
FILES = {
    "a.txt": f"\n{PROMPTS[0]}  \n\n{PROMPTS[1]}",
    "a.jsonl": "".join(json.dumps({"id": 1, "prompt": prompt}) + "\n\n" for prompt in PROMPTS),
    "lines.txt": "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS),
    "a.json": json.dumps(PROMPTS, indent=2, ensure_ascii=False),
    "a.csv": 'id,Prompt\n1,"Where is the café, please?"\n,\n2,"Say ""yes""; then stop."\n',
    "a.CSV": 'My prompts\n\nprompt;id\nWhere is the café, please?;1\n"Say ""yes""; then stop.";2\n',
    "a.tsv": f"prompt\tid\n{PROMPTS[0]}\t1\n{PROMPTS[1]}\t2\n",
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_the_same_however_it_was_saved(name, tmp_path):
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "cp1252"]:
        for newline in ["\n", "\r\n", "\r"]:
            (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
            assert read_prompts(tmp_path / name) == PROMPTS, (encoding, newline)


@pytest.mark.parametrize(
    ("name", "data", "complaint"),
    [
        ("a.txt", b" \n\n", "holds no prompts"),
        ("a.xlsx", b"PK\3\4\x14\0\0\0\0\0", "is not text"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": b}', "line 2"),
        ("a.jsonl", b'{"prompt": "a"}\n{"question": "b"}', "Item 2"),
        ("a.json", b'["\\ud83d"]', "surrogate"),
        ("a.csv", b"question\nWhy?", "no column headed prompt"),
        ("a.csv", b"id,prompt\n1,Well, why?", "line 2 .* more cells than headings"),
        ("a.csv", b'prompt\n"Why?\nHow?', "line 3"),
    ],
)
def test_a_file_that_cannot_be_read_says_where(name, data, complaint, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(LabError, match=complaint):
        read_prompts(tmp_path / name)
