"""Alters saved files."""

import hashlib
import json
import zipfile


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    """Change the members, and seal the file again as a forger would."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
        archive.comment = b"0" * 64
    body = path.read_bytes()[:-64]
    path.write_bytes(body + hashlib.sha256(body).hexdigest().encode())


def replacing(name, old, new):
    def change(members):
        assert old in members[name]
        members[name] = members[name].replace(old, new, 1)

    return change


def places(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ():
        yield tree, key
        yield from places(tree[key])


def mutate(rng, members):
    """Change one place of the manifest at random."""
    manifest = json.loads(members["manifest.json"])
    spots = list(places(manifest["content"]))
    (holder, key), (other, other_key) = rng.choice(spots), rng.choice(spots)
    swapped = json.loads(json.dumps(other[other_key]))
    holder[key] = rng.choice([-1, 0, 1, 2, 7, 1000]) if type(holder[key]) is int else rng.choice([swapped, None, []])
    members["manifest.json"] = json.dumps(manifest)
