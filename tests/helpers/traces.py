"""Read a `.trace.json` back."""

import json


def tracks_of(path):
    """The spans of each named track, having checked that they nest."""
    entries = json.loads(path.read_bytes())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in entries if e["ph"] == "M"}
    tracks = {}
    for entry in (entry for entry in entries if entry["ph"] == "X"):
        start = entry["ts"]
        key = names[entry["pid"], None], names[entry["pid"], entry["tid"]]
        tracks.setdefault(key, []).append((start, start + entry["dur"], entry["name"]))
    for spans in tracks.values():
        for start, end, _ in spans:
            assert not any(start < other < end < its_end for other, its_end, _ in spans)
    return tracks
