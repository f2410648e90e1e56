"""Leaving out the nodes that our exporter adds only to make up for a runtime, such as for a MaxPool that skips NaN.

Each has a note that names the operand to take in its place. Some work in pairs, so the notes count only while no other
tool has rewritten the nodes. A graph that keeps its guards gives the same results, with more work.
"""

from __future__ import annotations

import re
import zlib

import onnx

NOTE = re.compile(r"staticgraph\.guard of operand (\d)")


def is_as_exported(model: onnx.ModelProto) -> bool:
    stated = {entry.key: entry.value for entry in model.metadata_props}.get("staticgraph.nodes_crc32")
    if stated is None:
        return False
    return bool(stated == str(zlib.crc32(b"".join(node.SerializeToString() for node in model.graph.node))))


def unguarded(node: onnx.NodeProto) -> onnx.NodeProto:
    note = NOTE.fullmatch(node.doc_string)
    if note is None or int(note[1]) >= len(node.input):
        return node
    return onnx.helper.make_node("Identity", [node.input[int(note[1])]], node.output, node.name)
