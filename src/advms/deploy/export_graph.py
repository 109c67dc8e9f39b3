"""Joining the members' graphs into one, in which each row runs through its own member only."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.helper import make_node

from advms.version import __version__

_CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "no_rows": np.int64(0),
    "first_axis": np.array([0], np.int64),
    "second_axis": np.array([1], np.int64),
}


def pool_model(
    members: Sequence[ModelProto], edges: Sequence[float], input_shape: tuple[int, ...], classes: int
) -> ModelProto:
    """Member `m` answers the rows with `edges[m] <= draw < edges[m + 1]`."""
    constants = _CONSTANTS | {"classes": np.array([classes], np.int64)}
    constants |= {f"edge_{number}": np.float32(edge) for number, edge in enumerate(edges)}
    nodes = _blank_logits()
    for number, member in enumerate(members):
        nodes += _answer_own_rows(member, number, classes)
    nodes.append(make_node("Identity", [f"logits_{len(members)}"], ["logits"]))
    graph = helper.make_graph(
        nodes,
        "advms",
        [_floats("input", "N", *input_shape), _floats("draw", "N")],
        [_floats("logits", "N", classes)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = {opset.domain: opset for member in members for opset in member.opset_import}
    return helper.make_model(
        graph,
        opset_imports=list(opsets.values()),
        ir_version=members[0].ir_version,
        producer_name="advms",
        producer_version=__version__,
    )


def _blank_logits() -> list[NodeProto]:
    """Zeros for the members to fill, once `draw` is known to be sound.

    ONNX has no assertion, so a bad `draw` fails in an ordinary node, whose name the runtime's error shows.
    A draw of exactly 1 passes, because rounding a float64 draw to float32 can give it.
    """
    return [
        make_node("Shape", ["input"], ["rows"], end=1),
        make_node("Reshape", ["draw", "rows"], ["draws"], "draw must hold one value per row", allowzero=1),
        make_node("GreaterOrEqual", ["draws", "zero"], ["not_below"]),
        make_node("LessOrEqual", ["draws", "one"], ["not_above"]),
        make_node("And", ["not_below", "not_above"], ["inside"]),
        make_node("Not", ["inside"], ["outside"]),
        make_node("Cast", ["outside"], ["index"], to=TensorProto.INT64),
        make_node("Unsqueeze", ["zero", "first_axis"], ["only_index_0"]),
        make_node("Gather", ["only_index_0", "index"], ["zeros"], "draw must lie in [0, 1)"),
        make_node("Unsqueeze", ["zeros", "second_axis"], ["column"]),
        make_node("Concat", ["rows", "classes"], ["logits_shape"], axis=0),
        make_node("Expand", ["column", "logits_shape"], ["logits_0"]),
    ]


def _answer_own_rows(model: ModelProto, number: int, classes: int) -> list[NodeProto]:
    """Nodes that fill in one member's rows. Without any, the member is skipped and not run on an empty batch."""
    own, before = f"member_{number}_", f"logits_{number}"
    member = onnx.compose.add_prefix_graph(model.graph, f"member_{number}/", inplace=True)
    _drop_notes(member)
    run = [
        make_node("Squeeze", [own + "found", "first_axis"], [own + "rows"]),
        make_node("Gather", ["input", own + "rows"], [member.input[0].name]),
        *member.node,
        make_node("Transpose", [own + "found"], [own + "places"]),
        make_node("ScatterND", [before, own + "places", member.output[0].name], [own + "filled"]),
    ]
    skip = [make_node("Identity", [before], [own + "kept"])]
    return [
        make_node("GreaterOrEqual", ["draws", f"edge_{number}"], [own + "from"]),
        make_node("Less", ["draws", f"edge_{number + 1}"], [own + "to"]),
        make_node("And", [own + "from", own + "to"], [own + "drawn"]),
        make_node("NonZero", [own + "drawn"], [own + "found"]),
        make_node("Size", [own + "found"], [own + "count"]),
        make_node("Greater", [own + "count", "no_rows"], [own + "needed"]),
        make_node(
            "If",
            [own + "needed"],
            [f"logits_{number + 1}"],
            then_branch=helper.make_graph(
                run, own + "run", [], [_floats(own + "filled", "N", classes)], member.initializer
            ),
            else_branch=helper.make_graph(skip, own + "skip", [], [_floats(own + "kept", "N", classes)]),
        ),
    ]


def _drop_notes(graph: GraphProto) -> None:
    """The exporter's notes hold stack traces, with source lines and paths from this machine."""
    for part in (graph, *graph.node, *graph.initializer, *graph.value_info, *graph.input, *graph.output):
        part.ClearField("metadata_props")
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _drop_notes(attribute.g)


def _floats(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
