"""Seeded damage to one file of a checkpoint: to its bytes, or to one value of its structure."""

import json
import zipfile
from argparse import Namespace

import torch

_NUMBERS = [0, 1, -1, 2, 3, 33, 1000, 10**9, 2**31, 2**40, 2**63, 10**30, 0.5, float("nan")]
_OTHERS = [None, True, "", "x", "..", "../x", "a\0b", "a." * 2000, [], {}, [[]], ["x", 10**10]]
_RUNS = [b"\0", b"\x01", b"\xff", b"\xff\xff\xff\x7f", b"\xff" * 8, b"r\xff\xff\xff\x7f", b"9" * 9]
_DEEP = "a value that nests deeply"


def mutate(path, random):
    """Returns what it did."""
    content = path.read_bytes()
    if random.random() < 0.25:
        return _write_damaged(path, content, random)
    if path.suffix == ".json":
        text, done = _mutated_json(content, random)
        path.write_bytes(text)
        return done
    if path.suffix == ".safetensors":
        end = 8 + int.from_bytes(content[:8], "little")
        header, done = _mutated_json(content[8:end], random)
        path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
        return done
    zipped = zipfile.is_zipfile(path)
    if zipped and random.random() < 0.3:
        return _damage_the_pickle(path, random)
    try:
        root = [torch.load(path, weights_only=False)]
    except Exception:  # a text file, or one with DeepSpeed's own classes
        return _write_damaged(path, content, random)
    done = _mutate_value(root, random, [torch.zeros(()), torch.zeros(0), torch.zeros(3, 5), root])
    torch.save(root[0], path, _use_new_zipfile_serialization=zipped)
    return done


def _write_damaged(path, content, random):
    damaged, done = _damaged(content, random)
    path.write_bytes(damaged)
    return done


def _damaged(content, random):
    """Mostly near an end, where the headers are."""
    reach = min(random.choice([16, 600, 4000, len(content)]), len(content))
    at = random.choice([random.randrange(reach), len(content) - 1 - random.randrange(reach)])
    run = random.choice([*_RUNS, random.randbytes(1), bytes([content[at] ^ 1])])
    kind = random.choice(["cut", "inserted", *["written"] * 6])
    rest = {"cut": b"", "inserted": content[at:], "written": content[at + len(run) :]}[kind]
    return content[:at] + run + rest, f"{run!r} {kind} at {at}"


def _damage_the_pickle(path, random):
    """Under a right checksum, so that it is read."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    name = next(name for name in records if name.endswith("data.pkl"))
    records[name], done = _damaged(records[name], random)
    with zipfile.ZipFile(path, "w") as archive:
        for name, record in records.items():
            archive.writestr(name, record)
    return f"{done} of the pickle"


def _mutated_json(text, random):
    root = [json.loads(text)]
    done, depth = _mutate_value(root, random, [_DEEP]), random.choice([50, 500, 100_000])
    return json.dumps(root[0]).replace(f'"{_DEEP}"', "[" * depth + "]" * depth).encode(), done


def _mutate_value(root, random, extras):
    """Walks down at random, so that a lone count is as likely a victim as a dict of weights."""
    parent, key, trail = root, 0, []
    while True:
        node = parent[key]
        if isinstance(node, tuple):
            node = parent[key] = list(node)
        node = vars(node) if isinstance(node, Namespace) else node
        if not (isinstance(node, dict | list) and node) or random.random() < 0.1 * bool(trail):
            break
        parent, key = (
            node,
            random.choice(list(node) if isinstance(node, dict) else range(len(node))),
        )
        trail.append(key)
    if trail and random.random() < 0.15:
        del parent[key]
        return f"{trail} removed"
    numeric = isinstance(node, int | float) and random.random() < 0.7
    parent[key] = random.choice(_NUMBERS if numeric else [*_NUMBERS[::3], *_OTHERS, *extras * 2])
    return f"{trail} set to {parent[key]!r:.40}"
