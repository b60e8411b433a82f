"""Reads the file of `lab bench --prompts`: lines of text, JSON, or a table with a prompt column."""

import csv
import io
import json
from pathlib import Path

from lab.errors import InputError
from lab.storage import LARGEST_TEXT, read_text

_SHAPES = 'Give one prompt on each line, as text or as {"prompt": "..."}.'


def read_prompts(path: Path) -> tuple[str, ...]:
    text = read_text(path, _SHAPES)
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        prompts = _from_table(text, path)
    elif suffix in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"'):
        prompts = _from_json(text, path)
    else:
        prompts = [line.strip() for line in text.split("\n")]
    if kept := tuple(prompt for prompt in prompts if prompt.strip()):
        return kept
    raise InputError(f"{path} holds no prompts. {_SHAPES}")


def _from_json(text: str, path: Path) -> list[str]:
    """One value after another, on a line each or not. A value is a prompt, or a list of them."""
    prompts: list[str] = []
    decoder, position = json.JSONDecoder(), 0
    text = text.rstrip()
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON ({error}). {_SHAPES}") from None
        for item in value if isinstance(value, list) else [value]:
            prompt = item.get("prompt") if isinstance(item, dict) else item
            if not isinstance(prompt, str):
                raise InputError(f'Item {len(prompts) + 1} of {path} has no "prompt" that is text. {_SHAPES}')
            if any("\ud800" <= character <= "\udfff" for character in prompt):
                raise InputError(f"Item {len(prompts) + 1} of {path} has half of a surrogate pair. Mend it.")
            prompts.append(prompt)
    return prompts


def _from_table(text: str, path: Path) -> list[str]:
    """The column under the heading `prompt`. The separator is the one that shows such a heading."""
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(LARGEST_TEXT)
    for number, line in enumerate(lines[:20], 1):  # A title may stand above the headings.
        for separator in ",;\t|":
            headings = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=separator))]
            if "prompt" in headings:
                return _column(lines, number, separator, headings, path)
    raise InputError(f"{path} has no column headed prompt. Add that heading, or save the prompts as .txt.")


def _column(lines: list[str], start: int, separator: str, headings: list[str], path: Path) -> list[str]:
    column, prompts = headings.index("prompt"), []
    rows = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(headings) :]):
                raise csv.Error("more cells than headings")
            if column < len(row):
                prompts.append(row[column].strip())
    except csv.Error as error:
        raise InputError(
            f"Cannot read line {start + rows.line_num} of {path}: {error}. Put the prompt in double quotes."
        ) from None
    return prompts
